"""Expresses any bilinear map of two arrays as a batch of matrix products."""

import math
import string
from functools import lru_cache

from mpc.ring import ELEMENTWISE, RingArray, Shape


class MatmulLayout:
    """Reshapes the operands to (batch, rows, inner) and (batch, inner, columns)."""

    def __init__(self, spec: str, left: Shape, right: Shape, result: Shape) -> None:
        if spec == ELEMENTWISE:
            out = string.ascii_letters[: len(result)]
            first, second = (out[len(out) - len(shape) :] for shape in (left, right))
        else:
            first, second, out = spec.replace("->", ",").split(",")
        # Axes of length 1 are dropped, which handles broadcasting.
        a, b, c = (
            {axis: size for axis, size in zip(axes, shape, strict=True) if size != 1}
            for axes, shape in ((first, left), (second, right), (out, result))
        )
        batch = [axis for axis in c if axis in a and axis in b]
        rows, columns = ([axis for axis in c if axis not in other] for other in (b, a))
        inner = [axis for axis in a if axis not in c]
        self.arrange_left = _AxisRegrouping(a, batch, rows, inner)
        self.arrange_right = _AxisRegrouping(b, batch, inner, columns)
        order = batch + rows + columns
        self._sizes = [c[axis] for axis in order]
        self._inverse_order = [order.index(axis) for axis in c]
        self._result_shape = result

    def restore_result(self, elements: RingArray) -> RingArray:
        """Convert `elements` from (batch, rows, columns) to the result's shape."""
        reordered = elements.reshape(self._sizes).transpose(self._inverse_order)
        return reordered.reshape(self._result_shape)


get_layout = lru_cache(maxsize=1024)(MatmulLayout)


class _AxisRegrouping:
    def __init__(self, sizes: dict[str, int], *groups: list[str]) -> None:
        self._sizes = list(sizes.values())
        self._order = [list(sizes).index(axis) for group in groups for axis in group]
        self.shape = [math.prod(sizes[axis] for axis in group) for group in groups]

    def __call__(self, elements: RingArray) -> RingArray:
        return elements.reshape(self._sizes).transpose(self._order).reshape(self.shape)
