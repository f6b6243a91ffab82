"""Shared fixed-point arrays in Z128, with NumPy's operators, for all data that is not per row.

An operation is queued on the session's scheduler and returns immediately. Rounds run only when
shares are needed, as by `shares` or a comparison, and each round serves all ready operations, so a
formula costs as many rounds as its longest dependency chain. Both holders and the dealer must
request shares at the same points.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from mpc import shared
from mpc.backends import uint128
from mpc.protocols.compare import compare_less_than, compute_masked_or, convert_bits
from mpc.protocols.inputs import share_input
from mpc.protocols.multiply import multiply_shares
from mpc.protocols.truncate import extend_ring, reduce_ring, truncate_shares
from mpc.ring import MATMUL, Z64, Z128, Floats, RingArray, Shape
from mpc.scheduler import Deferred, ProtocolCoroutine, create_resolved
from mpc.session import Session
from mpc.shared import Shared

FRACTION_BITS = 44


class SharedFixedPoint:
    """A shared array with FRACTION_BITS fraction bits. A scalar has shape (1,). Floats are public.

    Sums hold magnitudes up to 2^82. A product must be below 2^38, and takes two rounds. When
    multiplied by a non-integer float, however small, the array itself must also be below 2^38: the
    factor keeps its leading digits, and the product is truncated only afterwards.
    """

    __slots__ = "deferred", "session", "shape"
    __array_ufunc__ = None  # Makes NumPy defer to the reflected operators, as in `array + x`.

    def __init__(
        self, session: Session, shares: Shared | Deferred[Shared], shape: Shape = ()
    ) -> None:
        """`shape` is required if `shares` is an unresolved Deferred."""
        self.session = session
        self.deferred = create_resolved(shares) if isinstance(shares, Shared) else shares
        self.shape = shape if self.deferred.pending_count else self.deferred.value.shape

    @staticmethod
    def from_public(session: Session, values: ArrayLike) -> SharedFixedPoint:
        elements = uint128.from_float(values, FRACTION_BITS)
        return SharedFixedPoint(session, session.zeros(Z128, elements.shape) + elements)

    @staticmethod
    def from_private(
        session: Session, owner: str, shape: Shape, values: ArrayLike | None
    ) -> SharedFixedPoint:
        """Share `values`, which `owner` supplies. Other roles' `values` are ignored."""
        elements = None
        if session.role == owner and values is not None:
            elements = uint128.from_float(values, FRACTION_BITS).reshape(shape)
        return SharedFixedPoint(session, share_input(session, owner, Z128, shape, elements))

    @staticmethod
    def from_shares(session: Session, x: Shared, fraction_bits: int) -> SharedFixedPoint:
        """Convert `x`, in Z64 or Z128, which has `fraction_bits` fraction bits."""
        shares: Shared | Deferred[Shared] = x
        if x.ring is Z64:
            shares = session.scheduler.schedule_task(lambda: extend_ring.coroutine(session, x))
        return SharedFixedPoint(session, shares, x.shape).ldexp(FRACTION_BITS - fraction_bits)

    @property
    def shares(self) -> Shared:
        """The shares. Reading this property runs any rounds that they need."""
        return self.session.scheduler.wait_for(self.deferred)

    @property
    def T(self) -> SharedFixedPoint:
        return self.rearrange_elements(np.transpose)

    def to_z64(self, fraction_bits: int) -> tuple[Shared, SharedFixedPoint]:
        """Round to `fraction_bits`, and return the shares in Z64 and the rounded value."""
        rounded = self.ldexp(fraction_bits - FRACTION_BITS)
        return reduce_ring(rounded.shares), rounded.ldexp(FRACTION_BITS - fraction_bits)

    def map_shares(
        self,
        function: Callable[..., ProtocolCoroutine[Shared] | Shared],
        *others: SharedFixedPoint,
        shape: Shape | None = None,
    ) -> SharedFixedPoint:
        """Schedule `function` on the shares of self and `others`. Shapes broadcast by default."""
        inputs = [x.deferred for x in others]
        result = self.session.scheduler.schedule_task(function, self.deferred, *inputs)
        if result.pending_count and shape is None:
            shapes = {self.shape, *[x.shape for x in others]}
            shape = self.shape if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        return SharedFixedPoint(self.session, result, shape or ())

    def ldexp(self, exponent: int) -> SharedFixedPoint:
        """Multiply by 2^exponent, for |exponent| <= 64. Local unless `exponent` is negative."""
        if exponent < 0:
            return self.map_shares(lambda x: truncate_shares.coroutine(self.session, x, -exponent))
        if exponent == 0:
            return self
        return self.map_shares(lambda x: x.with_elements(uint128.shift_left(x.elements, exponent)))

    def round_to_bits(self, bits: int) -> SharedFixedPoint:
        """Round to the nearest multiple of 2^-bits. Deterministic: repeats do not average out."""
        session, biased = self.session, self + 2.0 ** (-bits - 1)
        estimate = biased.ldexp(bits - FRACTION_BITS).ldexp(FRACTION_BITS - bits)

        def compute_sign(x: Shared) -> ProtocolCoroutine[Shared]:
            sign_bits = yield from _compute_sign_bits(session, x)
            return (yield from convert_bits.coroutine(session, sign_bits, Z128))

        return estimate - (biased - estimate).map_shares(compute_sign).ldexp(FRACTION_BITS - bits)

    def rearrange_elements(self, transform: Callable[[RingArray], RingArray]) -> SharedFixedPoint:
        shape = transform(np.ndarray(self.shape, bool, b"0", 0, (0,) * len(self.shape))).shape
        return self.map_shares(lambda x: x.rearrange_elements(transform), shape=shape)

    def sum(self) -> SharedFixedPoint:
        """Sum along the last axis."""
        if len(self.shape) == 1:
            return self.map_shares(Shared.sum, shape=(1,))
        return self.map_shares(lambda x: x.sum()[..., 0], shape=self.shape[:-1])

    def dot(self, other: SharedFixedPoint) -> SharedFixedPoint:
        """Return the inner product with `other` along the last axis, truncating once."""
        products = self.map_shares(partial(multiply_shares.coroutine, self.session), other)
        return products.sum().ldexp(-FRACTION_BITS)

    def compute_sign_bits(self) -> Shared:
        """Return secret bits [x < 0]. Cost: three rounds for a few hundred elements, up to six."""
        return self.session.scheduler.wait_for(self.schedule_sign_bits())

    def schedule_sign_bits(self) -> Deferred[Shared]:
        protocol = partial(_compute_sign_bits, self.session)
        return self.session.scheduler.schedule_task(protocol, self.deferred)

    def __getitem__(self, index: Any) -> SharedFixedPoint:
        return self.rearrange_elements(lambda elements: elements[index])

    def __bool__(self) -> NoReturn:
        raise TypeError("cannot branch on a secret: open it with `reveal_decisions`")

    def __add__(self, other: SharedFixedPoint | Floats | float) -> SharedFixedPoint:
        return self._apply_operator(Shared.__add__, other)

    __radd__ = __add__

    def __sub__(self, other: SharedFixedPoint | Floats | float) -> SharedFixedPoint:
        return self._apply_operator(Shared.__sub__, other)

    def __rsub__(self, other: Floats | float) -> SharedFixedPoint:
        return -self + other

    def __neg__(self) -> SharedFixedPoint:
        return self.map_shares(Shared.__neg__)

    def __mul__(self, other: SharedFixedPoint | float) -> SharedFixedPoint:
        if isinstance(other, SharedFixedPoint):
            product = self.map_shares(partial(multiply_shares.coroutine, self.session), other)
            return product.ldexp(-FRACTION_BITS)
        if other == int(other):
            return self if other == 1 else self.map_shares(lambda x: x * int(other))
        # Small factors keep their significant digits.
        bits = min(64, FRACTION_BITS - min(0, math.frexp(other)[1]))
        return (self * round(math.ldexp(other, bits))).ldexp(-bits)

    __rmul__ = __mul__

    def __matmul__(self, other: SharedFixedPoint) -> SharedFixedPoint:
        """Multiply this matrix by `other`, a matrix or a vector."""
        if len(other.shape) == 1:
            return (self @ other[:, None])[:, 0]
        function = partial(multiply_shares.coroutine, self.session, spec=MATMUL)
        product = self.map_shares(function, other, shape=(self.shape[0], other.shape[1]))
        return product.ldexp(-FRACTION_BITS)

    def _apply_operator(
        self, operator: Callable[[Shared, Any], Shared], other: SharedFixedPoint | Floats | float
    ) -> SharedFixedPoint:
        if isinstance(other, SharedFixedPoint):
            return self.map_shares(operator, other)
        if isinstance(other, np.ndarray):
            return self.map_shares(operator, SharedFixedPoint.from_public(self.session, other))
        return self.map_shares(lambda x: operator(x, round(math.ldexp(other, FRACTION_BITS))))


def _compute_sign_bits(session: Session, x: Shared) -> ProtocolCoroutine[Shared]:
    flat = x.rearrange_elements(np.ravel)
    bits = yield from compare_less_than.coroutine(session, flat, Z128.from_int(0))
    return bits.rearrange_elements(lambda elements: elements.reshape(x.shape))


def concatenate(parts: Sequence[SharedFixedPoint]) -> SharedFixedPoint:
    first, *rest = parts
    shape = sum(part.shape[0] for part in parts), *first.shape[1:]
    return first.map_shares(lambda *shares: shared.concatenate(shares), *rest, shape=shape)


def stack(parts: Sequence[SharedFixedPoint]) -> SharedFixedPoint:
    return concatenate([part[None] for part in parts])


def create_diagonal(vector: SharedFixedPoint) -> SharedFixedPoint:
    return vector.rearrange_elements(np.diag)


def check_nonnegative(*groups: Sequence[SharedFixedPoint]) -> Shared:
    """Test, per group of vectors, that no element is negative. Open with `reveal_decisions`.

    A vector that is in several `groups` is compared once.
    """
    vectors = list(dict.fromkeys(x for group in groups for x in group))
    ends = np.cumsum([x.shape[0] for x in vectors])
    indices = {x: np.arange(end - x.shape[0], end) for x, end in zip(vectors, ends, strict=True)}
    group_indices = [np.concatenate([indices[x] for x in group]) for group in groups]
    sign_bits = concatenate(vectors).compute_sign_bits()
    return compute_masked_or(vectors[0].session, sign_bits, group_indices)
