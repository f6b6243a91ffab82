"""Reads the cells of a file or directory, choosing the reader by the file extension."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from mpc.errors import InputError
from parties.column_names import match_column_names
from parties.read_options import ReadOptions
from parties.tables.cells import RawCells, create_read_error
from parties.tables.id_normalization import normalize_ids
from parties.tables.ids import append_keys
from parties.tables.readers.delimited import read_delimited
from parties.tables.readers.header import create_id_column_error
from parties.tables.readers.parquet import list_part_files, read_parquet
from parties.tables.readers.statistical import READER_NAMES, read_statistical_file
from parties.tables.readers.totals import drop_totals_row
from parties.tables.readers.workbook import read_workbook
from parties.tables.spill import concatenate_cells
from parties.tables.typed_columns import normalize_columns


def read_cells(
    path: Path, id_columns: Sequence[str], scratch: Path | None, options: ReadOptions
) -> RawCells:
    """Read `path`. The result has all `id_columns` and no duplicate column names."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"there is no file {path.name!r}", f"looked for {path.absolute()}")
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".zip"):
        raise InputError(f"{suffix} files cannot be read; save the table as CSV, xlsx or Parquet")
    typed_names = match_column_names(list(options.types), id_columns)
    options = replace(options, types=dict(zip(typed_names, options.types.values(), strict=True)))
    read_chunks = _READERS.get(suffix, read_delimited)
    try:
        cells = concatenate_cells(read_chunks(path, id_columns, options), scratch)
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        kind = "directory" if path.is_dir() else "file"
        raise create_read_error(f"the {kind} {path.name!r}", error) from None
    renamed = cells.table.rename_columns(match_column_names(cells.table.column_names, id_columns))
    cells = replace(cells, table=renamed.replace_schema_metadata(cells.table.schema.metadata))
    names = Counter(name for name in cells.table.column_names if name)
    if duplicates := [name for name, count in names.items() if count > 1]:
        raise InputError(f"more than one column is named {duplicates[0]!r}")
    if missing_ids := [name for name in id_columns if name not in names]:
        raise create_id_column_error(missing_ids[0], list(names))
    if cells.decimal_mark:
        cells = drop_totals_row(cells)
    try:
        table = cells.table
        if not cells.decimal_mark:
            table = normalize_columns(table, id_columns, options)
        for name in id_columns:
            if (keys := normalize_ids(table[name], name, options, cells.decimal_mark)) is not None:
                table = append_keys(table, name, keys)
    except pa.ArrowException as error:
        raise create_read_error(f"a column of {path.name!r}", error) from None
    return replace(cells, table=table)


def list_data_files(path: Path) -> list[Path]:
    return list_part_files(path) if path.is_dir() else [path]


_READERS = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    **dict.fromkeys(READER_NAMES, read_statistical_file),
}
