"""A test, without X'X, of whether other parties' filters alias some of an owner's columns."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mpc.disclosure import Disclosure
from mpc.models.column_split.data.conditioning import ColumnValues
from mpc.models.column_split.data.row_mask import RowGroup, RowMask, RowSample
from mpc.protocols.compare import compare_less_than, reduce_and
from mpc.protocols.reveal import reveal_bits
from mpc.ring import Z32, Floats, RingArray
from mpc.shared import concatenate


def find_cells(categories: Sequence[NDArray[np.int16]], keep: NDArray[np.bool_]) -> list[RowGroup]:
    """Return a group for each combination of `categories` that occurs in the rows of `keep`."""
    indices = np.flatnonzero(keep)
    codes = np.zeros(len(indices), np.intp)
    for levels in categories:
        codes = np.unique(codes << 16 | levels[: len(indices)], return_inverse=True)[1]
    row_codes = np.full(len(keep), -1, np.int32)
    row_codes[indices] = codes
    return [RowGroup(row_codes, code) for code in range(codes.max() + 1)]


def detect_degenerate_columns(
    row_mask: RowMask,
    sample: RowSample,
    values: ColumnValues,
    candidates: list[int],
    cells: Sequence[RowGroup],
    keep: NDArray[np.bool_],
    *,
    intercept: bool,
) -> bool:
    """Return whether any party has an empty one of `cells`, or a constant one of `candidates`.

    Such a column is zero in every row used or, with an `intercept`, at its minimum or maximum.
    Opens: that one bit, which implies that X'X is singular, to the roles that compute.
    """
    session, indices = row_mask.session, np.flatnonzero(keep)
    constants = np.zeros((3 if intercept else 1, len(candidates)))
    for position, index in enumerate(candidates if intercept else ()):
        column = values[[index], slice(0, len(indices))]
        constants[1:, position] = column.min(), column.max()
    reader = partial(_flag_differences, values, candidates, constants, indices)
    counts = [
        row_mask.sum_private_vectors(party, Z32, count, sample.rows, reader)
        for party, count in row_mask.exchange_counts(constants.size)
    ]
    counts += [sizes for _, sizes in row_mask.count_group_rows(cells, sample.rows)]
    if not counts:
        return False
    nonempty = compare_less_than(session, concatenate(counts), Z32.from_int(1))[0] + 1
    is_degenerate, recipients = reduce_and(session, nonempty) + 1, session.roles.computing_roles
    return bool(reveal_bits(session, is_degenerate, Disclosure.ALIASED, recipients)[0])


def _flag_differences(
    values: ColumnValues,
    columns: list[int],
    constants: Floats,
    indices: NDArray[np.intp],
    rows: slice,
) -> RingArray:
    """Return (constants, rows): 1 where a column differs from its constant, in rows `indices`."""
    start, stop = np.searchsorted(indices, [rows.start, rows.stop]).tolist()
    differs = values[columns, slice(start, stop)] != constants[:, :, None]
    flags = np.zeros((constants.size, rows.stop - rows.start), np.uint32)
    flags[:, indices[start:stop] - rows.start] = differs.reshape(constants.size, stop - start)
    return flags
