"""Plaintext whitening of an owner's columns, so that 64-bit shares are precise enough.

The columns are read in chunks, in three passes for their statistics and one for quantisation, so
they are never copied whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mpc.lane_runner import RowReader
from mpc.lanes import rebase_slice, split_range
from mpc.precision import COLUMN_BITS, COLUMN_LIMIT, GROUP_ROWS
from mpc.ring import Floats, RingArray

_ALIAS_TOLERANCE = 1e-11  # Relative to a column's norm: the tolerance of R's glm.
_WELL_CONDITIONED = 1e-3  # Cholesky squares the condition number; past this, QR is needed.
_OUTLIER_FACTOR = 2.0**40  # Times the largest training value: beyond the clip limit, but finite.
_HOLDOUT_SHRINK = 64  # A column may be scaled down by this factor to represent hold-out rows.
_LIMIT = COLUMN_LIMIT / (1 + 2.0**-COLUMN_BITS)  # Leaves a margin for rounding.
_BAND_WIDTH = 64


class ColumnValues(Protocol):
    """Columns that are indexed like a (columns, rows) array."""

    def __iter__(self) -> Iterator[Floats]: ...

    def __getitem__(self, index: tuple[list[int], slice], /) -> Floats:
        """Return a copy."""


@dataclass(frozen=True)
class WhitenedColumns:
    """Orthogonal columns with |x| <= COLUMN_LIMIT that span an owner's centred columns.

    If b are their coefficients, the owner's `retained_indices` have `to_original_basis @ b`, and
    the intercept gains `intercept_weights @ b`. The L2 penalty is `sum(penalty * b**2)`.
    """

    retained_indices: list[int]
    column_count: int
    reader: RowReader[RingArray] = field(repr=False)  # (columns, rows); read once, in any thread.
    to_original_basis: Floats = field(repr=False)
    intercept_weights: Floats = field(repr=False)
    means: Floats = field(repr=False)  # Subtracted from the retained columns.
    penalty: Floats = field(repr=False)
    second_moment: Floats = field(repr=False)
    step_scale: Floats = field(repr=False)  # sqrt(mean x^4 / mean x^2): large for rare levels.
    clipped: NDArray[np.bool_] = field(repr=False)  # Hold-out rows that exceed COLUMN_LIMIT.


@dataclass(frozen=True)
class _CentredColumns:
    """The columns at `indices`, each divided by its `unit`, minus its `mean`."""

    values: ColumnValues
    indices: list[int]
    unit: Floats
    mean: Floats
    training_count: int  # Later rows are hold-out rows.

    def read_rows(self, rows: slice) -> Floats:
        x, unit = self.values[self.indices, rows], self.unit[:, None]
        if rows.stop > self.training_count:
            np.clip(x, -_OUTLIER_FACTOR * unit, _OUTLIER_FACTOR * unit, out=x)
        x *= 1 / unit
        x -= self.mean[:, None]
        return x

    def read_whitened(self, whitening: Floats, rows: slice) -> Floats:
        """Return `whitening.T @ x`, in bands that skip the zeros of a triangular matrix."""
        x = self.read_rows(rows)
        result = np.empty_like(x)
        for band in split_range(slice(0, len(x)), _BAND_WIDTH):
            stop = len(x) if whitening[band.stop :, band].any() else band.stop
            np.matmul(whitening[:stop, band].T, x[:stop], out=result[band])
        return result

    def select_columns(self, retained: list[int]) -> _CentredColumns:
        indices = [self.indices[k] for k in retained]
        return replace(self, indices=indices, unit=self.unit[retained], mean=self.mean[retained])


@dataclass(frozen=True)
class _Quantiser:
    """Encodes whitened columns. Rounding is stochastic, or a level's rows would share one error."""

    x: _CentredColumns
    whitening: Floats
    intercept_count: int
    present_indices: NDArray[np.intp] | None  # None if every row is present.

    def __call__(self, rows: slice) -> RingArray:
        if self.present_indices is None:
            return self._quantise_rows(rows)
        start, stop = np.searchsorted(self.present_indices, [rows.start, rows.stop]).tolist()
        sources = np.full(rows.stop - rows.start, stop - start)
        sources[self.present_indices[start:stop] - rows.start] = np.arange(stop - start)
        return self._quantise_rows(slice(start, stop), padding=1).take(sources, axis=1)

    def _quantise_rows(self, rows: slice, padding: int = 0) -> RingArray:
        """Encode `rows`, which index the present rows, and append `padding` rows of zeros."""
        count, limit = rows.stop - rows.start, _LIMIT * 2.0**COLUMN_BITS
        elements = np.empty((self.intercept_count + len(self.whitening), count + padding), np.int64)
        elements[: self.intercept_count], elements[:, count:] = 2**COLUMN_BITS, 0
        scaled, random = self.whitening * 2.0**COLUMN_BITS, np.random.default_rng()
        for chunk in split_range(rows, GROUP_ROWS):
            part = self.x.read_whitened(scaled, chunk)
            np.clip(part, -limit, limit, out=part)
            part += random.random(part.shape[1])
            np.floor(part, out=part)
            elements[self.intercept_count :, rebase_slice(chunk, rows.start)] = part
        return elements.view(np.uint64)


def whiten_columns(
    columns: ColumnValues,
    candidates: list[int],
    present: NDArray[np.bool_],
    *,
    centred: bool,
    has_ones: bool,
    l2: float,
    training_rows: slice = slice(None),
) -> WhitenedColumns:
    """Whiten the `candidates` among `columns`, after a column of ones if `has_ones`.

    `columns` has a value for each row that is `present`; the other rows get zeros. Only the leading
    `training_rows` determine the whitening. Without L2, whitening is triangular, so the first k
    columns keep their span, and a column that depends on earlier ones is dropped. With L2 all are
    retained, the penalty is whitened along with them, and a rotation makes it diagonal.
    """
    row_count = int(np.count_nonzero(present))
    training_count = int(np.count_nonzero(present[training_rows]))
    largest, means = _compute_extent(columns, candidates, training_count)
    unit = np.maximum(_ceil_power_of_two(np.maximum(largest, np.sqrt(l2))), np.finfo(float).tiny)
    x = _CentredColumns(columns, candidates, unit, means / unit * centred, training_count)
    retained, factor = _compute_triangular_factor(x, np.sqrt(l2) / unit)
    x = x.select_columns(retained)
    ridge = np.sqrt(l2) / x.unit
    whitening = np.linalg.inv(factor)
    penalty = np.zeros(len(retained))
    if l2:
        penalty, rotation = np.linalg.eigh((whitening.T * ridge**2) @ whitening)
        whitening = whitening @ rotation
    largest, second, fourth = _compute_moments(x, whitening)
    shrink, exceeds_limit = _scale_to_limit(x, whitening, largest, slice(training_count, row_count))
    clipped = np.zeros(len(present), bool)
    clipped[present] = exceeds_limit
    whitening *= shrink
    present_indices = np.flatnonzero(present) if row_count < len(present) else None
    to_original = np.pad(whitening / x.unit[:, None], (int(has_ones), 0))
    intercept_weights = np.concatenate([[1.0] * has_ones, -x.mean @ whitening])
    penalty = np.concatenate([[0.0] * has_ones, np.maximum(penalty, 0) * shrink**2])
    second = np.r_[[1.0] * has_ones, second * shrink**2]
    fourth = np.r_[[1.0] * has_ones, fourth * shrink**4]
    return WhitenedColumns(
        x.indices,
        len(to_original),
        _Quantiser(x, whitening, int(has_ones), present_indices),
        to_original,
        intercept_weights,
        x.mean * x.unit,
        penalty,
        second,
        np.sqrt(fourth / np.maximum(second, 1e-300)),
        clipped,
    )


def _compute_extent(
    columns: ColumnValues, indices: list[int], row_count: int
) -> tuple[Floats, Floats]:
    """Return each column's largest magnitude and its mean, over the first `row_count` rows."""
    largest, sums = np.zeros((2, len(indices)))
    scale = 2.0 ** -row_count.bit_length()  # So that no sum overflows.
    for chunk in split_range(slice(0, row_count), GROUP_ROWS):
        x = columns[indices, chunk]
        largest = np.maximum(largest, _find_max_magnitude(x))
        sums += np.multiply(x, scale, out=x).sum(axis=1)
    return largest, sums / (row_count * scale)


def _compute_moments(x: _CentredColumns, whitening: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each whitened column's largest magnitude, second and fourth moments, in training."""
    max_square, second, fourth = np.zeros((3, len(whitening)))
    for chunk in split_range(slice(0, x.training_count), GROUP_ROWS):
        squares = x.read_whitened(whitening, chunk)
        squares *= squares
        max_square = np.maximum(max_square, squares.max(axis=1))
        second += squares.sum(axis=1)
        fourth += np.vecdot(squares, squares)
    return np.sqrt(max_square), second / x.training_count, fourth / x.training_count


def _scale_to_limit(
    x: _CentredColumns, whitening: Floats, largest: Floats, holdout_rows: slice
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the factor that scales each whitened column to the limit, and the clipped rows."""
    min_shrink = _ceil_power_of_two(np.maximum(largest / _LIMIT, 1))
    max_shrink = np.maximum(2 * min_shrink, _HOLDOUT_SHRINK)
    clipped = np.zeros(holdout_rows.stop, bool)
    for rows in split_range(holdout_rows, GROUP_ROWS):
        sizes = np.abs(x.read_whitened(whitening, rows))
        largest = np.maximum(largest, sizes.max(axis=1))
        clipped[rows] = (sizes > _LIMIT * max_shrink[:, None]).any(axis=0)
    return 1 / np.clip(_ceil_power_of_two(largest / _LIMIT), min_shrink, max_shrink), clipped


def _find_max_magnitude(x: Floats) -> Floats:
    largest: Floats = np.maximum(x.max(axis=1, initial=0), -x.min(axis=1, initial=0))
    return largest


def _ceil_power_of_two(size: Floats) -> Floats:
    """Return the smallest power of two that is at least `size`; 1 for zero."""
    result: Floats = np.exp2(np.ceil(np.log2(np.where(size > 0, size, 1))))
    return result


def _compute_triangular_factor(x: _CentredColumns, ridge: Floats) -> tuple[list[int], Floats]:
    """Return the independent columns, and their upper triangular R: R'R = X'X / n + ridge^2."""
    row_count, retained = x.training_count, list(range(len(ridge)))
    chunks = map(x.read_rows, split_range(slice(0, row_count), GROUP_ROWS))
    gram = sum(chunk @ chunk.T for chunk in chunks) / row_count + np.diag(ridge**2)
    deviation = np.sqrt(np.diag(gram))
    floor = _ALIAS_TOLERANCE * np.hypot(deviation, x.mean)
    try:
        factor = np.linalg.cholesky(gram).T
        if np.all(np.diag(factor) > np.maximum(_WELL_CONDITIONED * deviation, floor)):
            return retained, factor
    except np.linalg.LinAlgError:
        pass
    factor = np.empty((0, len(retained)))
    for group in split_range(slice(0, row_count), GROUP_ROWS):
        factor = _compute_qr_factor(np.vstack([factor, x.read_rows(group).T]))
    factor = _compute_qr_factor(np.vstack([factor / np.sqrt(row_count), np.diag(ridge)]))
    while (aliased := np.flatnonzero(np.abs(np.diag(factor)) <= floor[retained])).size:
        del retained[aliased[0]]
        factor = _compute_qr_factor(np.delete(factor, aliased[0], axis=1))
    return retained, factor


def _compute_qr_factor(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.qr(matrix, mode="r"))
