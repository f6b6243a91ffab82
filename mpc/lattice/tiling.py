"""A matrix product as products of polynomials, with no rotations, after Cheetah (ePrint 2022/207).

Take a tile A of m x k and a tile B of k x n, with m k n within the degree. Put A[i, j] at the power
i k n + k - 1 - j and B[j, c] at c k + j. The product has (A B)[i, c] at i k n + c k + k - 1, and
terms that wrap around the degree have powers below k - 1.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mpc.lattice.parameters import LIMB_BITS, MAX_TERMS, LatticeParameters
from mpc.ring import RingArray

# Microseconds at both holders per prime, at degree 8192, including transmission.
_ENCRYPT_COST, _RESULT_COST, _ENCODE_COST, _PRODUCT_COST = 1700, 1900, 120, 80


@dataclass(frozen=True)
class Tiling:
    """Tiles a (rows, inner) plaintext matrix times an (inner, columns) encrypted matrix."""

    parameters: LatticeParameters
    limb_count: int
    shape: tuple[int, int, int]
    tile: tuple[int, int, int]

    @property
    def tile_counts(self) -> list[int]:
        return [-(-length // size) for length, size in zip(self.shape, self.tile, strict=True)]

    @property
    def cost(self) -> float:
        rows, inner, columns = self.tile_counts
        cost = (_ENCRYPT_COST * inner + _RESULT_COST * rows) * columns
        cost += (_ENCODE_COST + _PRODUCT_COST * columns) * rows * inner * self.limb_count
        return cost * self.parameters.prime_count * self.parameters.degree / 8192

    def split_axis(self, axis: int) -> list[slice]:
        length, size = self.shape[axis], self.tile[axis]
        return [slice(start, min(start + size, length)) for start in range(0, length, size)]

    def encode_left(self, tile: RingArray) -> RingArray:
        _, k, n = self.tile
        coefficients = np.zeros((len(tile), k * n), tile.dtype)
        coefficients[:, k - tile.shape[1] : k] = tile[:, ::-1]
        return coefficients.ravel()[: (len(tile) - 1) * k * n + k]

    def encode_right(self, tile: RingArray) -> RingArray:
        coefficients = np.zeros((tile.shape[1], self.tile[1]), tile.dtype)
        coefficients[:, : len(tile)] = tile.T
        return coefficients.ravel()

    def get_result_indices(self, rows: slice, columns: slice) -> RingArray:
        """Return the coefficient indices of the result tile (`rows`, `columns`), row-major."""
        _, k, n = self.tile
        starts = np.arange(rows.stop - rows.start)[:, None] * n
        indices: RingArray = (starts + np.arange(columns.stop - columns.start)) * k + k - 1
        return indices.ravel()


@lru_cache(maxsize=1024)
def select_tiling(
    parameters: LatticeParameters, bits: int, shape: tuple[int, int, int]
) -> Tiling | None:
    """Return the cheapest tiling for `bits`-bit signed plaintexts, or None if all are too noisy."""
    rows, inner, columns = shape
    tilings = (
        Tiling(parameters, -(-bits // LIMB_BITS), shape, (m, k, n))
        for m in _list_tile_sizes(rows)
        if m * inner <= MAX_TERMS
        for n in _list_tile_sizes(columns)
        if (k := min(inner, parameters.degree // (m * n)))
    )
    return min(tilings, key=lambda tiling: tiling.cost, default=None)


def _list_tile_sizes(length: int) -> list[int]:
    """Return the candidate tile sizes that split `length` into nearly equal parts."""
    small_sizes = range(1, math.isqrt(length) + 1)
    return sorted({*small_sizes, *(-(-length // count) for count in small_sizes)})
