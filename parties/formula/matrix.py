"""Model columns as products of coded factors, computed lazily for the requested rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mpc.lanes import split_range
from mpc.precision import GROUP_ROWS
from parties.formula.evaluate import require_finite, translate_errors
from parties.formula.factors import CodedColumn, Factor, Product

_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ModelColumns:
    """Finite model columns, without an intercept. Iteration yields whole columns."""

    products: Sequence[Sequence[CodedColumn]] = field(default=(), repr=False)
    row_count: int = 0
    unload: Callable[[], None] = lambda: None  # Evicts memory-mapped factors after each read.

    def __len__(self) -> int:
        return len(self.products)

    def __iter__(self) -> Iterator[_Floats]:
        return map(self.compute_column, range(len(self)))

    def __getitem__(self, index: tuple[Sequence[int], slice]) -> _Floats:
        """Return a new array of shape (columns, rows)."""
        columns, rows = index
        values = np.empty((len(columns), len(range(self.row_count)[rows])))
        for column, out in zip(columns, values, strict=True):
            _multiply_columns(self.products[column], rows, out)
        self.unload()
        return values

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(":".join(part.name for part in parts) for parts in self.products)

    def compute_column(self, index: int) -> _Floats:
        values: _Floats = self[[index], :][0]
        return values

    def to_dense(self, spare_count: int = 0) -> _Floats:
        """Return all columns as an array, after `spare_count` uninitialised ones."""
        values = np.empty((spare_count + len(self), self.row_count))
        for parts, out in zip(self.products, values[spare_count:], strict=True):
            _multiply_columns(parts, slice(None), out)
        return values

    def multiply_coefficients(self, coefficients: _Floats) -> _Floats:
        """Return `coefficients @ self.to_dense()`, computed in row chunks."""
        totals = np.empty((len(coefficients), self.row_count))
        for rows in split_range(slice(0, self.row_count), GROUP_ROWS):
            totals[:, rows] = coefficients @ self[range(len(self)), rows]
        return totals


def build_model_columns(
    products: Sequence[Product], factors: Mapping[str, Factor], row_count: int
) -> ModelColumns:
    columns = []
    for product in products:
        coded = [factors[text].encode_columns(reduced) for text, reduced in product.items()]
        with translate_errors(":".join(product)):
            # The first factor's columns vary fastest.
            for reversed_parts in itertools.product(*reversed(coded)):
                columns.append(parts := reversed_parts[::-1])
                if not math.isfinite(math.prod(part.max_abs for part in parts)):
                    require_finite(_multiply_columns(parts, slice(None), np.empty(row_count)))
    return ModelColumns(columns, row_count)


def _multiply_columns(parts: Sequence[CodedColumn], rows: slice, out: _Floats) -> _Floats:
    out[:] = parts[0].read(rows)
    for part in parts[1:]:
        out *= part.read(rows)
    return out
