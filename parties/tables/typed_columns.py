"""Normalises the columns of a typed file: binary strings, time zones and category order."""

import json
from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc.errors import InputError
from parties.read_options import ReadOptions, format_option_hint

_BINARY_TYPE_IDS = {pa.binary().id, pa.large_binary().id, pa.binary_view().id, pa.binary(1).id}


class UnusableType(pa.ExtensionType):  # type: ignore[misc]
    """Marks a column that is an error only if a model uses it. That error prints the type."""

    def __init__(self, storage_type: pa.DataType, description: str) -> None:
        self._description = description
        super().__init__(storage_type, "ssglm.unusable")

    def __str__(self) -> str:
        return self._description

    def __arrow_ext_serialize__(self) -> bytes:
        return self._description.encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Self:
        return cls(storage_type, serialized.decode())


def normalize_columns(table: pa.Table, id_columns: Sequence[str], options: ReadOptions) -> pa.Table:
    zones = _read_pandas_zones(table.schema)
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_timestamp(column.type) and name in zones:
            column = column.cast(pa.timestamp(column.type.unit, zones[name]))
        column = _decode_binary(column, options.encoding or "utf-8")
        if name in id_columns:
            if isinstance(column.type, UnusableType) or pa.types.is_nested(column.type):
                raise InputError(f"the ID column {name!r} has the type {column.type}")
        elif pa.types.is_dictionary(column.type):
            column = _unify_levels(column)
        elif pa.types.is_float16(column.type):
            column = _widen_float16(column)
        elif pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            column = _check_timestamps(column)
        columns.append(column)
    return pa.table(columns, names=table.column_names, metadata=table.schema.metadata)


def _mark_unusable(column: pa.ChunkedArray, description: str) -> pa.ChunkedArray:
    return UnusableType(column.type, description).wrap_array(column)


def _read_pandas_zones(schema: pa.Schema) -> dict[str, str]:
    """int96 columns, and files from fastparquet, have their zone only in pandas' metadata."""
    metadata = (schema.metadata or {}).get(b"pandas", b"")
    if b"datetimetz" not in metadata:
        return {}
    return {
        column["name"]: zone
        for column in json.loads(metadata)["columns"]
        if (zone := (column.get("metadata") or {}).get("timezone"))
    }


def _decode_binary(column: pa.ChunkedArray, encoding: str) -> pa.ChunkedArray:
    """Decode strings that were written without Parquet's annotation, as by Impala and Hive."""
    if column.type == pa.uuid():
        uuids = [value and str(value) for value in column.to_pylist()]
        return pa.chunked_array([uuids], pa.large_string())
    is_dictionary = pa.types.is_dictionary(column.type)
    if (column.type.value_type if is_dictionary else column.type).id not in _BINARY_TYPE_IDS:
        return column
    try:
        return pa.chunked_array([_decode_chunk(chunk, encoding) for chunk in column.chunks])
    except UnicodeError, pa.ArrowInvalid:
        hint = format_option_hint("encoding", "NAME=cp1252")
        return _mark_unusable(column, f"binary, and is not {encoding.upper()} text ({hint})")


def _decode_chunk(chunk: pa.Array, encoding: str) -> pa.Array:
    if pa.types.is_dictionary(chunk.type):
        levels = _decode_chunk(chunk.dictionary, encoding)
        return pa.DictionaryArray.from_arrays(chunk.indices, levels, ordered=chunk.type.ordered)
    if encoding == "utf-8":
        text = chunk.cast(pa.large_binary()).cast(pa.large_string())
    else:
        values = [None if value is None else value.decode(encoding) for value in chunk.to_pylist()]
        text = pa.array(values, pa.large_string())
    return pc.utf8_rtrim(text, "\0") if pa.types.is_fixed_size_binary(chunk.type) else text


def _widen_float16(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return each fraction as its shortest decimal, so that a stored 0.3 equals the constant."""
    distinct = column.cast(pa.float32()).drop_null().unique()
    values = distinct.to_numpy()
    decimals = values.astype(np.float16).astype(str).astype(np.float64)
    widened = pa.array(np.where(values == np.floor(values), values, decimals))
    return widened.take(pc.index_in(column.cast(pa.float32()), distinct))


def _check_timestamps(column: pa.ChunkedArray) -> pa.ChunkedArray:
    zone = getattr(column.type, "tz", None)
    if getattr(column.type, "unit", None) not in ("us", "ns"):
        try:
            column.cast(pa.timestamp("us", zone))
        except pa.ArrowInvalid:
            return _mark_unusable(column, "date, with values over 290,000 years from 1970")
    try:
        pc.local_timestamp(pa.scalar(0, pa.timestamp("us", zone)))
    except pa.ArrowInvalid:
        return _mark_unusable(column, f"timestamp, in the unknown time zone {zone!r}")
    return column


def _unify_levels(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Give all row groups one dictionary, in an order that agrees with each one's own."""
    chunks = column.chunks
    if all(first.dictionary.equals(second.dictionary) for first, second in pairwise(chunks)):
        return column
    sorter: TopologicalSorter[object] = TopologicalSorter()
    for levels in dict.fromkeys(tuple(chunk.dictionary.to_pylist()) for chunk in chunks):
        for index, level in enumerate(levels):
            sorter.add(level, *levels[max(index - 1, 0) : index])
    groups = []
    with suppress(CycleError):
        sorter.prepare()
        while sorter.is_active():
            groups.append(sorter.get_ready())
            sorter.done(*groups[-1])
    if not groups or any(len(group) > 1 for group in groups):
        if not column.type.ordered:
            return column
        return _mark_unusable(column, "ordered category, with no single order in all row groups")
    dictionary = pa.array([level for (level,) in groups], column.type.value_type)
    codes = [pc.index_in(chunk.dictionary, dictionary).take(chunk.indices) for chunk in chunks]
    ordered = column.type.ordered
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(indices, dictionary, ordered=ordered) for indices in codes]
    )
