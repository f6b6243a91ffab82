"""Additively shared arrays and their local (non-interactive) operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from mpc.ring import Ring, RingArray, Shape


@dataclass(frozen=True, slots=True, eq=False)
class Shared:
    """One role's share of x = x0 + x1. `holder` is 0 or 1, or None with shape-only `elements`.

    An int or array operand is public, and is a raw ring element: it is not scaled.
    """

    ring: Ring
    holder: int | None
    elements: RingArray = field(repr=False)

    @property
    def shape(self) -> Shape:
        return self.elements.shape

    def with_elements(self, elements: RingArray, ring: Ring | None = None) -> Shared:
        """Wrap `elements` as the same role's share of another secret."""
        return Shared(ring or self.ring, self.holder, elements)

    def __add__(self, other: Shared | RingArray | int) -> Shared:
        return self.with_elements(self.ring.add(self.elements, self._get_share(other)))

    def __sub__(self, other: Shared | RingArray | int) -> Shared:
        return self.with_elements(self.ring.subtract(self.elements, self._get_share(other)))

    def __neg__(self) -> Shared:
        return self.with_elements(self.ring.subtract(self.ring.from_int(0), self.elements))

    def __mul__(self, public: RingArray | int) -> Shared:
        factor = self.ring.from_int(public) if isinstance(public, int) else public
        return self.with_elements(self.ring.multiply(self.elements, factor))

    def __getitem__(self, index: Any) -> Shared:
        return self.with_elements(self.elements[index])

    def __bool__(self) -> NoReturn:
        raise TypeError("cannot branch on a secret: open it with `reveal_decisions`")

    def rearrange_elements(self, transform: Callable[[RingArray], RingArray]) -> Shared:
        """Apply `transform`, a public rearrangement such as a transpose."""
        return self.with_elements(transform(self.elements))

    def sum(self, axis: int = -1) -> Shared:
        """Sum along `axis`, keeping it with length 1. BITS is not supported."""
        return self.with_elements(self.ring.sum(self.elements, axis))

    def _get_share(self, other: Shared | RingArray | int) -> RingArray:
        if isinstance(other, Shared):
            return other.elements
        if isinstance(other, int):
            return self.ring.from_int(other if self.holder == 0 else 0)
        return other if self.holder == 0 else np.zeros_like(other)


def concatenate(parts: Sequence[Shared]) -> Shared:
    return parts[0].with_elements(np.concatenate([part.elements for part in parts]))


def stack(parts: Sequence[Shared]) -> Shared:
    return concatenate([part[None] for part in parts])
