"""Tensor contractions of unsigned integers, dispatched to the faster backend."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GRAM = "pr,qr->pq"

# The compiled product is nearly three times as fast as NumPy's, but loading its compiler takes as
# long as it saves on this many multiply-adds, which most jobs never reach: benchmarks/kernels.py.
_BREAK_EVEN_OPERATIONS = 1.25e9
_COMPILE_THRESHOLD = 2 * _BREAK_EVEN_OPERATIONS
_MIN_RESULT_SIZE = 100  # Entries in the result.
_operation_count = 0.0


def declare_workload(operation_count: float) -> None:
    """Declare that a job needs about `operation_count` multiply-adds in GRAM products."""
    global _operation_count
    if operation_count >= _BREAK_EVEN_OPERATIONS:
        _operation_count = _COMPILE_THRESHOLD


def compute_einsum(spec: str, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Return `einsum(spec, a, b)` with wrapping unsigned arithmetic."""
    global _operation_count
    if spec == GRAM and a.dtype == np.uint64 and len(a) * len(b) >= _MIN_RESULT_SIZE:
        _operation_count += len(a) * b.size
        if _operation_count >= _COMPILE_THRESHOLD:
            from mpc.backends.winograd import compute_gram

            return compute_gram(a, b)
    result: NDArray[Any] = np.einsum(spec, a, b)
    return result
