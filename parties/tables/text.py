"""Conversion of a column to text, in which each cell's format depends only on that cell."""

from decimal import Decimal

import pyarrow as pa

from mpc.errors import InputError
from parties.tables.cells import format_times, trim_text


def format_cells(cells: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Return `cells` as trimmed text, with typed numbers and dates formatted as in a text file."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    data_type = cells.type
    if pa.types.is_nested(data_type):
        raise InputError(f"column {name!r} has the type {data_type}, which a model cannot use")
    if pa.types.is_timestamp(data_type):
        cells = format_times(cells)
    if pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        numbers = map(_format_decimal, cells.cast(pa.string()).to_pylist())
        cells = pa.chunked_array([pa.array(numbers, pa.large_string())])
    return trim_text(cells)


def _format_decimal(number: str | None) -> str | None:
    """Format `number` without an exponent or trailing fractional zeros. NaN becomes None."""
    if number is None or (value := Decimal(number)).is_nan():
        return None
    digits = f"{value:f}" if value else "0"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
