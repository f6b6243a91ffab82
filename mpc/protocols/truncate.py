"""Exact truncation and ring conversion.

If 0 <= y < 2^(k-1) is shared modulo 2^k, then its shares, read as signed integers, sum to y, or to
y - 2^k if both are negative. One product of two private bits therefore corrects the wraparound.
Only those bits are opened, each masked by a fresh random bit.
"""

import numpy as np

from mpc.backends import uint128
from mpc.protocols.multiply import multiply_bits
from mpc.ring import Z32, Z64, Z128
from mpc.scheduler import ProtocolCoroutine
from mpc.session import InteractiveProtocol, Session
from mpc.shared import Shared


@InteractiveProtocol
def truncate_shares(session: Session, x: Shared, shift_bits: int) -> ProtocolCoroutine[Shared]:
    """Return [x / 2^shift_bits] in Z64 or Z128, with unbiased stochastic rounding.

    Requires: |x| <= 2^(k-2) - 2^shift_bits in a k-bit ring, 0 < shift_bits <= min(64, k - 3), and,
    for no bias, shares with uniform low bits, as any product has; unchecked on shares.
    Cost: one round; two bits per element, and a correction of 4 bytes, or 8 past 32 bits.
    """
    offset = 1 << x.ring.bits - 2
    y = (x + (offset + (1 << shift_bits) - 1)).elements
    top = (y["high"] if x.ring is Z128 else y).view(np.int64)
    wrapped = yield from multiply_bits.coroutine(session, top < 0, Z32 if shift_bits <= 32 else Z64)
    correction = np.left_shift(wrapped, 64 - shift_bits, dtype=np.uint64)
    if x.ring is Z128:
        shifted = uint128.shift_right(y, shift_bits)
        elements = uint128.pack_words(shifted["low"], shifted["high"] + correction)
    else:
        top >>= shift_bits
        correction += top.view(np.uint64)
        elements = correction
    return x.with_elements(elements) - (offset >> shift_bits)


@InteractiveProtocol
def extend_ring(session: Session, x: Shared) -> ProtocolCoroutine[Shared]:
    """Convert `x` from Z64 to Z128. Requires |x| < 2^62. Cost: one round; 8 bytes and two bits."""
    y = (x + 2**62).elements
    extended = uint128.from_signed(y)
    high = extended["high"] + (yield from multiply_bits.coroutine(session, y.view(np.int64) < 0))
    return x.with_elements(uint128.pack_words(y, high), Z128) - 2**62


def reduce_ring(x: Shared) -> Shared:
    """Convert `x` from Z128 to Z64, locally."""
    return x.with_elements(x.elements["low"], Z64)
