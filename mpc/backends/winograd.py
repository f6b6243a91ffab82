"""Matrix products modulo 2^64 in half the multiplications, compiled by Numba.

Processors multiply 64-bit words slowly. In any commutative ring (Winograd, 1968),

    a0 b0 + a1 b1  =  (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

and the last two terms depend on one row each, so they are computed per row, not per pair of rows.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Uint64Array = NDArray[np.uint64]


def compute_gram(a: Uint64Array, b: Uint64Array) -> Uint64Array:
    """Return `a @ b.T`."""
    half = a.shape[1] // 2
    first, second, odd = slice(half), slice(half, 2 * half), slice(2 * half, None)
    result: Uint64Array = np.einsum("pr,qr->pq", a[:, odd], b[:, odd])
    result -= np.einsum("pr,pr->p", a[:, first], a[:, second])[:, None]
    result -= np.einsum("qr,qr->q", b[:, first], b[:, second])
    result += _compiled_kernel(np.ascontiguousarray(a), np.ascontiguousarray(b))
    return result


def _sum_paired_products(a: Uint64Array, b: Uint64Array) -> Uint64Array:
    """Process two rows of `a` and of `b` at a time, so that each loaded word is used twice."""
    half = a.shape[1] // 2
    result = np.empty((len(a), len(b)), np.uint64)
    for i in range(0, len(a), 2):
        k = min(i + 1, len(a) - 1)
        a0, a1, c0, c1 = a[i, :half], a[i, half:], a[k, :half], a[k, half:]
        for j in range(0, len(b), 2):
            m = min(j + 1, len(b) - 1)
            b0, b1, d0, d1 = b[j, :half], b[j, half:], b[m, :half], b[m, half:]
            ab = cb = ad = cd = np.uint64(0)
            for r in range(half):
                ab += (a0[r] + b1[r]) * (a1[r] + b0[r])
                cb += (c0[r] + b1[r]) * (c1[r] + b0[r])
                ad += (a0[r] + d1[r]) * (a1[r] + d0[r])
                cd += (c0[r] + d1[r]) * (c1[r] + d0[r])
            result[i, j], result[k, j], result[i, m], result[k, m] = ab, cb, ad, cd
    return result


def _compile_kernel() -> Any:
    matrix = numba.types.Array(numba.uint64, 2, "C", readonly=True)
    try:
        return numba.njit((matrix, matrix), nogil=True, cache=True)(_sum_paired_products)
    except RuntimeError, OSError:  # No writable cache directory.
        return numba.njit((matrix, matrix), nogil=True)(_sum_paired_products)


_compiled_kernel = _compile_kernel()
