"""Reads a Parquet file, or a directory of part files that form one table."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from mpc.errors import InputError
from parties.read_options import ReadOptions
from parties.tables.cells import RawCells, create_read_error, is_text
from parties.tables.readers.header import normalize_column_name

# pandas and Dask store an unnamed index as a column, which `y ~ .` must not pick up.
_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_NULL_PARTITIONS = "", "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOGS = {"_delta_log", ".hoodie"}


def read_parquet(path: Path, id_columns: Sequence[str], options: ReadOptions) -> Iterator[RawCells]:
    for table in _read_directory(path) if path.is_dir() else _read_row_groups(path):
        names = [
            "" if _INDEX.fullmatch(name) and name not in id_columns else normalize_column_name(name)
            for name in table.column_names
        ]
        renamed = table.rename_columns(names)
        yield RawCells(renamed.replace_schema_metadata(table.schema.metadata), None)


def list_part_files(directory: Path) -> list[Path]:
    """Return the files under `directory` in natural order, except hidden and marker files."""
    parts, visited = [], dict[str, str]()
    for parent, subdirectories, files in os.walk(directory, onerror=_raise_error, followlinks=True):
        if (first := visited.setdefault(os.path.realpath(parent), parent)) != parent:
            raise InputError(
                f"the directory {directory.name!r} reaches a subdirectory twice: "
                "a link would repeat its rows",
                f"compare {first} with {parent}",
            )
        if _TRANSACTION_LOGS.intersection(subdirectories):
            raise InputError(
                f"the directory {directory.name!r} is a Delta or Hudi table, whose files include "
                "deleted rows; export it as plain Parquet"
            )
        subdirectories[:] = [name for name in subdirectories if _is_data(name)]
        parts += [Path(parent, name) for name in files if _is_data(name)]
    return sorted(parts, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)), p))


def _raise_error(error: OSError) -> None:
    raise error


def _is_data(name: str) -> bool:
    return not name.startswith(".") and (not name.startswith("_") or "=" in name)


def _open_parquet(source: pa.NativeFile) -> pyarrow.parquet.ParquetFile:
    """Open `source` with int96 times in microseconds: nanoseconds cover only 1677 to 2262."""
    return pyarrow.parquet.ParquetFile(source, coerce_int96_timestamp_unit="us")


def _read_row_groups(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as source:
        file = _open_parquet(source)
        if not file.num_row_groups:
            yield file.read()
        yield from map(file.read_row_group, range(file.num_row_groups))


def _read_directory(directory: Path) -> Iterator[pa.Table]:
    """Yield the row groups of every part. A part's path may contain values, so it stays private."""
    parts = list_part_files(directory)
    if not parts:
        raise InputError(f"the directory {directory.name!r} has no Parquet files")
    keys = {part: _parse_partition_keys(part.relative_to(directory)) for part in parts}
    schemas = {}
    for part in parts:
        try:
            with pa.OSFile(str(part)) as source:
                schemas[part] = _open_parquet(source).schema_arrow
        except (OSError, pa.ArrowException) as error:
            subject = f"a part of the Parquet directory {directory.name!r}"
            raise InputError(str(create_read_error(subject, error)), f"{part}: {error}") from None
        counts = Counter(schemas[part].names)
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"more than one column is named {duplicates[0]!r}", f"in {part}")
    _require_same_columns({part: [*schemas[part].names, *keys[part]] for part in parts})
    schema = _unify_schemas(schemas, keys)
    for part in parts:
        for table in _read_row_groups(part):
            for name in keys[part].keys() - table.column_names:
                value = pa.scalar(keys[part][name], pa.string()).cast(schema.field(name).type)
                table = table.append_column(name, pa.repeat(value, len(table)))
            yield table.select(schema.names).cast(schema)


def _parse_partition_keys(part: Path) -> dict[str, str | None]:
    """Return the Hive partition values in the path `part`, as in `year=2024/region=north`."""
    pairs = (name.split("=", 1) for name in part.parent.parts if "=" in name)
    return {
        unquote(key): None if text in _NULL_PARTITIONS else unquote(text) for key, text in pairs
    }


def _require_same_columns(names: dict[Path, list[str]]) -> None:
    first = next(iter(names))
    for part, part_names in names.items():
        if mismatched := set(part_names) ^ set(names[first]):
            raise InputError(
                f"the directory's parts have different columns: only some have {min(mismatched)!r}",
                f"compare {first} with {part}",
            )


def _unify_schemas(
    schemas: dict[Path, pa.Schema], keys: dict[Path, dict[str, str | None]]
) -> pa.Schema:
    """Return the schema of all parts. A column may have the null type in some of them."""
    types: dict[str, pa.DataType] = {}
    sources: dict[str, Path] = {}
    for part, schema in schemas.items():
        for name, data_type in zip(schema.names, map(_widen_type, schema.types), strict=True):
            if pa.types.is_null(types.get(name, pa.null())):
                types[name], sources[name] = data_type, part
            elif data_type not in (types[name], pa.null()):
                raise InputError(
                    f"the directory's parts give column {name!r} different types: "
                    f"{_describe_type(types[name])} and {_describe_type(data_type)}",
                    f"compare {sources[name]} with {part}",
                )
    for name in next(iter(keys.values())):
        texts = filter(None, (part_keys.get(name) for part_keys in keys.values()))
        is_integer = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
        types.setdefault(name, pa.int64() if is_integer else pa.large_string())
    return pa.schema(types, next(iter(schemas.values())).metadata)


def _widen_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with fixed offset and index widths, which writers choose for each part."""
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(pa.int32(), _widen_type(data_type.value_type), data_type.ordered)
    return pa.large_string() if is_text(data_type) else data_type


def _describe_type(data_type: pa.DataType) -> str:
    if pa.types.is_dictionary(data_type):
        return "categories"
    return "text" if is_text(data_type) else str(data_type)
