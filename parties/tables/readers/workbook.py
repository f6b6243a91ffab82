"""Reads an xlsx workbook. Cells are formatted as in a text file, so both get the same types."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import ParseError

import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from mpc.errors import InputError
from parties.column_names import match_column_names
from parties.read_options import ReadOptions
from parties.tables.cells import RawCells, create_read_error
from parties.tables.id_normalization import should_pad_ids
from parties.tables.readers.header import (
    MAX_HEADER_ROWS,
    create_header_error,
    find_header_row,
    normalize_column_name,
)
from parties.tables.readers.workbook_formats import (
    format_padded_number,
    parse_column_letters,
    read_padding_formats,
)

MAX_UNPACKED_BYTES = 500_000_000
MAX_SHEET_CELLS = 20_000_000
_EXACT_LIMIT = 1e15  # Spreadsheets keep 15 digits of a number.
_READ_ERRORS = (
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ParseError,
    KeyError,
)
_NONEMPTY_CELL = re.compile(rb'[<:]c [^>]*?\br="([A-Z]{1,3})(\d{1,10})"[^>]*(?<!/)>')


def read_workbook(
    path: Path, id_columns: Sequence[str], options: ReadOptions
) -> Iterator[RawCells]:
    try:
        _reject_oversized(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet, header_index, names = _find_sheet(workbook, id_columns)
            rows = sheet.to_python(preserve_errors=True)[header_index + 1 :]
            columns = [[row[index] for row in rows] for index in range(len(names))]
            del rows
            for index, name in enumerate(names):
                if name in id_columns:
                    _check_exact_ids(columns[index], name)
                    first_row, first_column = sheet.start or (0, 0)
                    origin = first_row + header_index + 1, first_column + index
                    padded = _format_padded_ids(path, sheet.name, columns[index], origin)
                    if padded != columns[index] and should_pad_ids(name, options):
                        columns[index] = padded
    except _READ_ERRORS as error:
        raise create_read_error(f"the file {path.name!r}", error) from None
    if options.decimal == "," or options.thousands == ".":  # Or 1.234 would be read as 1234.
        columns = [
            [_format_cell(c).replace(".", ",") if isinstance(c, float) else c for c in cells]
            for cells in columns
        ]
    arrays = [pa.array([_format_cell(c) or None for c in cells], pa.binary()) for cells in columns]
    yield RawCells(pa.table(arrays, names=names), ".")


def _find_sheet(
    workbook: CalamineWorkbook, id_columns: Sequence[str]
) -> tuple[CalamineSheet, int, list[str]]:
    """Return the first visible sheet that has the ID columns, its header's index and its names.

    A hidden sheet is often a stale copy, so it is read only if no visible sheet holds a table.
    """
    worksheets = [item for item in workbook.sheets_metadata if item.typ == SheetTypeEnum.WorkSheet]
    top_rows: list[list[str]] = []
    has_visible_table = False
    for item in sorted(worksheets, key=lambda item: item.visible != SheetVisibleEnum.Visible):
        is_visible = item.visible == SheetVisibleEnum.Visible
        sheet = workbook.get_sheet_by_name(item.name, load_merged_cells=False)
        rows = sheet.to_python(nrows=MAX_HEADER_ROWS, preserve_errors=True)
        top = [[normalize_column_name(_format_cell(cell)) for cell in row] for row in rows]
        if (header_index := find_header_row(top, id_columns)) is not None:
            if has_visible_table and not is_visible:
                raise InputError(
                    "only a hidden sheet has the ID columns; unhide it, or correct the header of "
                    "the visible sheet"
                )
            return sheet, header_index, match_column_names(top[header_index], id_columns)
        has_visible_table |= is_visible and min(sheet.height, sheet.width) > 1
        top_rows += top
    raise create_header_error(top_rows, id_columns)


def _reject_oversized(path: Path) -> None:
    """Enforce the size limits: the reader allocates a sheet's full rectangle, however sparse."""
    hint = "save the table as CSV or Parquet"
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            limit = MAX_UNPACKED_BYTES // 10**6
            raise InputError(f"the workbook unpacks to more than {limit} MB; {hint}")
        for part in archive.infolist():
            with archive.open(part) as stream:
                cells = _NONEMPTY_CELL.finditer(stream.read(part.file_size))
            last_rows = {cell[1]: cell[2] for cell in cells}
            row_count = max(map(int, last_rows.values()), default=0)
            column_count = max(map(parse_column_letters, last_rows), default=0)
            if row_count * column_count > MAX_SHEET_CELLS:
                raise InputError(f"a sheet spans more than {MAX_SHEET_CELLS:,} cells; {hint}")


def _check_exact_ids(cells: Sequence[object], name: str) -> None:
    if not all(map(_is_exact, cells)):
        raise InputError(
            f"the ID column {name!r} holds errors, or numbers that are not whole or have more "
            "than 15 digits; store the IDs as text"
        )


def _format_padded_ids[Cell](
    path: Path, sheet_name: str, cells: list[Cell], origin: tuple[int, int]
) -> list[Cell | str]:
    """Return the cells, from (row, column) `origin` down, as shown if any gains leading zeros."""
    formats = read_padding_formats(path, sheet_name)
    displayed: list[Cell | str] = list(cells)
    has_leading_zero = False
    for index, cell in enumerate(cells if formats else ()):
        tokens = formats.get((origin[0] + index, origin[1]))
        if tokens and (digits := _format_cell(cell)).isdigit() and not isinstance(cell, str):
            has_leading_zero |= len(digits) < tokens.count("0")
            displayed[index] = format_padded_number(digits, tokens)
    return displayed if has_leading_zero else list(cells)


def _is_exact(cell: object) -> bool:
    if isinstance(cell, int | float):
        return abs(cell) < _EXACT_LIMIT and cell == int(cell)
    return not isinstance(cell, CellError)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, bool):
        return str(cell).upper()
    return cell.value if isinstance(cell, CellError) else str(cell)
