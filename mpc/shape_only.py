"""Arrays that have a shape and a dtype but no data.

The dealer runs the holders' protocol code to learn which correlations they need, but has no shares,
so it computes on shape-only arrays at no cost. This is only an optimisation: an operation that is
not intercepted runs on real zeros and gives the same result.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ZERO_BUFFER = bytes(16)


class ShapeOnlyArray(np.ndarray[Any, Any]):
    """A zero-stride array of zeros. Elementwise operations on it return a ShapeOnlyArray."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)
        if method != "__call__":
            result = getattr(ufunc, method)(*map(np.asarray, inputs), **options)
            return create_shape_only(result.shape, result.dtype)
        if options:
            samples = [np.empty(0, x.dtype) if isinstance(x, np.ndarray) else x for x in inputs]
            dtype = ufunc(*samples, **options).dtype
        else:
            types: list[Any] = [getattr(x, "dtype", type(x)) for x in inputs]
            dtype = _resolve_dtype(ufunc, *types)
        return create_shape_only(np.broadcast(*inputs).shape, dtype)

    def __array_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if func is np.concatenate and not kwargs.get("axis"):
            parts, *_ = args
            return create_shape_only((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        return super().__array_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return create_shape_only, (self.shape, self.dtype)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        return create_shape_only(self.shape, dtype)


@lru_cache(maxsize=1024)
def _resolve_dtype(ufunc: np.ufunc, *types: Any) -> DTypeLike:
    return ufunc.resolve_dtypes((*(np.dtype(t) if t is bool else t for t in types), None))[-1]


def create_shape_only(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return ShapeOnlyArray(shape, dtype, _ZERO_BUFFER, 0, (0,) * len(shape))
