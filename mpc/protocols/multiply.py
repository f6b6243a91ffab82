"""Products of shared values, one share at a time.

A product has two local terms and two cross terms, which the provider computes. Treating shares
separately lets a matrix keep its mask for a whole job, and skips a share that is known to be zero.

If `bits` is given, both holders' elements must fit in that many bits as signed integers, and the
provider may be faster. That holds for a holder's private values, but not for a uniform share. Costs
here and in other protocols assume a dealer.
"""

from collections.abc import Sequence

import numpy as np

from mpc.correlations.provider import MaskedOperand as MaskedOperand
from mpc.correlations.provider import Operand, ProductSum
from mpc.correlations.provider import ProductTerm as ProductTerm
from mpc.ring import ELEMENTWISE, MATMUL, Z64, Ring, RingArray, Shape
from mpc.scheduler import ProtocolCoroutine, RoundMessage
from mpc.session import InteractiveProtocol, Session
from mpc.shared import Shared


def create_operand(
    x: Shared, bits: int | None = None, shapes: tuple[Shape, Shape] | None = None
) -> Operand:
    """Wrap `x` for `mask_shares`. Pass `shapes` if its shape differs between the holders."""
    return Operand(x.ring, x.elements, shapes or (x.shape, x.shape), bits or x.ring.bits)


@InteractiveProtocol
def mask_shares(
    session: Session, *values: Shared | Operand
) -> ProtocolCoroutine[list[MaskedOperand]]:
    """Mask each holder's elements of `values` with a fresh mask. Cost: one round."""
    operands = [create_operand(x) if isinstance(x, Shared) else x for x in values]
    return session.provider.mask_operands(operands)


def compute_product(
    session: Session, spec: str, shape: Shape, *terms: ProductTerm, cross_only: bool = False
) -> Shared:
    """Return shares of the sum of `terms`, with no further round.

    A term is left[side] x (right[0] + right[1]) or, if `cross_only`, left[side] x right[1 - side].
    Cost: one correction per element of the result, for any number of terms.
    """
    return compute_products(session, spec, [ProductSum(shape, terms)], cross_only=cross_only)[0]


def compute_products(
    session: Session, spec: str, sums: Sequence[ProductSum], *, cross_only: bool = False
) -> list[Shared]:
    """Batch `compute_product` over `sums`, so that both holders can compute concurrently."""
    ring = sums[0].terms[0].left.ring
    products = session.provider.compute_products(spec, sums, cross_only=cross_only)
    return [session.wrap_share(ring, elements) for elements in products]


@InteractiveProtocol
def multiply_shares(
    session: Session, x: Shared, y: Shared, spec: str = ELEMENTWISE, *, bits: int | None = None
) -> ProtocolCoroutine[Shared]:
    """Return [x y], broadcast or as matrices, untruncated. `bits` bounds the elements of `y`.

    Cost: one round; for equal shapes, five ring elements per element.
    """
    shape = (x.shape[0], y.shape[1]) if spec == MATMUL else np.broadcast_shapes(x.shape, y.shape)
    left, right = yield from mask_shares.coroutine(session, x, create_operand(y, bits))
    terms = ProductTerm(0, left, right), ProductTerm(1, left, right)
    return compute_product(session, spec, shape, *terms)


def multiply_private(session: Session, factor: Shared, x: Shared) -> Shared:
    """Return [factor x], where holder 0 knows `factor`. One round; 4 ring elements per element."""
    empty_shape = (0, *x.shape[1:])
    local = factor.with_elements(np.empty(empty_shape, x.ring.dtype)) if session.holder else factor
    left, right = mask_shares(session, create_operand(local, shapes=(x.shape, empty_shape)), x)
    return compute_product(session, ELEMENTWISE, x.shape, ProductTerm(0, left, right))


@InteractiveProtocol
def multiply_cross(
    session: Session, x: Shared, bits: int | None = None
) -> ProtocolCoroutine[Shared]:
    """Return [x0 x1], where holder i has xi. Cost: one round; three ring elements per element."""
    (masked,) = yield from mask_shares.coroutine(session, create_operand(x, bits))
    term = ProductTerm(0, masked, masked)
    return compute_product(session, ELEMENTWISE, x.shape, term, cross_only=True)


@InteractiveProtocol
def multiply_bits(
    session: Session, bits: RingArray, ring: Ring = Z64
) -> ProtocolCoroutine[RingArray]:
    """Return shares of m0 m1 in an integer `ring` of up to 64 bits. Holder i passes `bits` = mi.

    With random bits a and b, open e0 = m0 xor a and e1 = m1 xor b. Then
    m0 m1 = e1 m0 + e0 (m1 - e1) + (-1)^(e0 xor e1) a b.
    Cost: one round; two bits and one ring element per element.
    """
    count = bits.size
    mask, share = session.provider.draw_bit_products(ring, count)
    if session.holder is None:
        yield RoundMessage("bits", [mask])
        return share.reshape(bits.shape)
    packed = np.packbits(bits)
    masked = packed ^ mask
    (remote,) = yield RoundMessage("bits", [masked])
    flipped = np.unpackbits(masked ^ remote, count=count).view(np.int8)
    result = share.view(f"i{share.itemsize}") * (1 - 2 * flipped)
    result += np.unpackbits(remote & packed, count=count).view(np.int8)
    if session.holder == 1:
        result -= np.unpackbits(remote & masked, count=count).view(np.int8)
    elements: RingArray = result.view(ring.dtype).reshape(bits.shape)
    return elements
