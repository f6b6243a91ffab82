"""Detection of a report's non-data rows: units under the header, and totals at the end."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mpc.errors import InputError
from parties.tables.cells import RawCells, has_match, trim_text
from parties.tables.conversion.columns import ColumnConverter

_LABEL = re.compile(rb"(?i)\s*((grand|sub) ?)?(totals?|sum|summe|gesamt|totaal|totale)\s*:?\s*")
_NUMBER = rb"^\s*[-+]?[.,]?\d"
_SCAN_ROWS = 20  # Empty rows may follow the totals row.


def drop_totals_row(cells: RawCells) -> RawCells:
    """Drop the last row of untyped `cells` if it is labelled as a total and sums some column."""
    table = cells.table
    start = max(0, len(table) - _SCAN_ROWS)
    tail = zip(*(column.to_pylist() for column in table.slice(start).columns), strict=True)
    rows = [(k, row) for k, row in enumerate(tail, start) if any(c and c.strip() for c in row)]
    if not rows or not any(cell and _LABEL.fullmatch(cell) for cell in rows[-1][1]):
        return cells
    last_index, row = rows[-1]
    for name, cell in zip(table.column_names, row, strict=True):
        if name and cell and _is_column_total(cells, name, last_index):
            return replace(cells, table=table.slice(0, last_index))
    return cells


def reject_units_row(cells: RawCells, id_columns: Sequence[str]) -> None:
    """Raise if the first row has no ID, and has text above a column of numbers."""
    top = cells.table.slice(0, _SCAN_ROWS)
    if len(top) < 2 or not any(trim_text(top[name][:1]).null_count for name in id_columns):
        return
    first_row = [column[0].as_py() or b"" for column in top.columns]
    if not any(re.match(_NUMBER, cell) for cell in first_row) and any(
        cell.strip() and has_match(column[1:], _NUMBER.decode())
        for cell, column in zip(first_row, top.columns, strict=True)
    ):
        raise InputError("the row under the header looks like a row of units; remove it")


def _is_column_total(cells: RawCells, name: str, last_index: int) -> bool:
    with suppress(InputError):
        values = ColumnConverter(cells, name).convert_rows(np.arange(last_index + 1))
        if values.dtype.kind in "if":
            *addends, total = np.nan_to_num(np.asarray(values, np.float64))
            return bool(total) and bool(np.isclose(np.sum(addends), total, rtol=1e-3, atol=0))
    return False
