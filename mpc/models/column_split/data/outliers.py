"""Outliers, such as 9999999 for "unknown", in rows that another party removes.

An owner scales a column to all its usable rows, so the used rows may then differ by less than the
fixed-point precision.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mpc.backends import uint128
from mpc.disclosure import Disclosure
from mpc.models.column_split.data.row_mask import RowGroup, RowMask, RowSample
from mpc.protocols.compare import compare_less_than, reduce_and
from mpc.protocols.fixed_point import FRACTION_BITS, SharedFixedPoint
from mpc.protocols.multiply import multiply_shares
from mpc.protocols.reveal import reveal_bits
from mpc.ring import Z128, Floats, RingArray
from mpc.shared import stack

_MAX_RANGE_RATIO = 256  # A column's range may be this many times that of the used rows.
_MIN_VARIANCE_RATIO = 2.0**-14  # Relative to the column's variance.


def find_outlier_rows(
    vectors: Iterable[Floats], keep: NDArray[np.bool_], used_count: int
) -> Iterator[RowGroup]:
    """Yield the rows outside each narrow cluster of values that has `used_count` rows or more.

    Each of `vectors` has a value for each row in `keep`; further values are ignored.
    """
    row_indices = np.flatnonzero(keep)
    for vector in vectors if len(row_indices) > used_count else ():
        values = vector[: len(row_indices)]
        for low, high in _find_clusters(np.sort(values), used_count):
            outside = np.zeros(len(keep), bool)
            outside[row_indices] = (values < low) | (values > high)
            yield RowGroup(outside, True)


def _find_clusters(ordered: Floats, size: int) -> Iterator[tuple[float, float]]:
    max_range = ordered[-1] / _MAX_RANGE_RATIO - ordered[0] / _MAX_RANGE_RATIO
    for part in np.split(ordered, np.flatnonzero(np.diff(ordered) > max_range) + 1):
        if len(part) >= size and 0 < part[-1] - part[0] <= max_range:
            yield part[0], part[-1]
            yield from _find_clusters(part, size)


def detect_range_compression(
    row_mask: RowMask,
    sample: RowSample,
    columns: Sequence[Floats],
    keep: NDArray[np.bool_],
    *,
    centred: bool,
) -> NDArray[np.bool_]:
    """Flag this party's `columns` that vary in the used rows, but far less than in `keep`.

    Such a column may only look aliased. Its ranks determine exactly whether it varies.
    Opens: a flag per column to its owner.
    """
    session, flags = row_mask.session, np.zeros(len(columns), bool)
    for party, count in row_mask.exchange_counts(len(columns)):
        for index in range(count):
            elements: RingArray = np.empty(0)
            if party == session.role:
                elements = _encode_moments(columns[index], keep, centred)
            reader = partial(_slice_rows, elements)
            sums = row_mask.sum_private_vectors(party, Z128, 4, sample.rows, reader)
            means, ranks = SharedFixedPoint(session, sums[:2]) * (1 / sample.used_count), sums[2:]
            variance, spread = means[1:], ranks[1:] * sample.used_count
            if centred:
                variance -= means[:1] * means[:1]
                spread -= multiply_shares(session, ranks[:1], ranks[:1])
            varies = compare_less_than(session, spread, Z128.from_int(1))[0] + 1
            is_narrow = (variance - _MIN_VARIANCE_RATIO).compute_sign_bits()
            is_compressed = reduce_and(session, stack([is_narrow, varies]))[0]
            if reveal_bits(session, is_compressed, Disclosure.ALIASED, [party])[0]:
                flags[index] = True
    return flags


def _slice_rows(elements: RingArray, rows: slice) -> RingArray:
    return elements[:, rows]


def _encode_moments(column: Floats, keep: NDArray[np.bool_], centred: bool) -> RingArray:
    """Return each row's standardised value and its square, and its rank and its square."""
    values, ranks = np.zeros(len(keep)), np.zeros(len(keep), np.int64)
    scaled = column / (np.abs(column).max() or 1)
    scaled -= scaled.mean() * centred
    values[keep] = scaled / (np.sqrt(np.mean(scaled**2)) or 1)
    ranks[keep] = np.unique(column, return_inverse=True)[1] if centred else column != 0
    if centred and ranks.max() < 2:  # Two values are never too close.
        ranks[:] = 0
    rank_powers = uint128.from_signed(np.array([ranks, ranks**2]).view(np.uint64))
    return np.concatenate([uint128.from_float([values, values**2], FRACTION_BITS), rank_powers])
