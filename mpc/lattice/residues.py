"""Integers modulo a product q of primes in a residue number system (RNS), and scaling to a ring."""

import math
from collections.abc import Sequence

import numpy as np

from mpc.ring import Ring, RingArray

_LIMB_BITS = 32


class RnsBasis:
    """Arrays of residues have shape (primes, count). The primes are below 2^60."""

    def __init__(self, primes: Sequence[int]) -> None:
        self.primes, self.modulus = tuple(primes), math.prod(primes)
        self._prime_column = np.array(primes, np.uint64)[:, None]

    def add(self, a: RingArray, b: RingArray) -> RingArray:
        total = a + b
        reduced: RingArray = np.minimum(total, total - self._prime_column)
        return reduced

    def reduce_limbs(self, limbs: RingArray, factor: int = 1, offset: int = 0) -> RingArray:
        """Reduce factor x + offset, where `limbs` (count, limbs) has x's 32-bit limbs, low first.

        The sum of limb times constant is exact modulo 2^64, and floats give its quotient.
        """
        shifts = range(0, _LIMB_BITS * limbs.shape[1], _LIMB_BITS)
        table = np.array([[(factor << k) % p for k in shifts] for p in self.primes], np.uint64)
        rows = np.ascontiguousarray(limbs.T)
        quotient = np.rint(table / self._prime_column @ rows.astype(np.float64)).astype(np.uint64)
        total = np.einsum("pk,kc->pc", table, rows.astype(np.uint64))
        remainder = total - quotient * self._prime_column
        reduced: RingArray = np.minimum(remainder, remainder + self._prime_column)
        if not offset:
            return reduced
        return self.add(reduced, np.array([[offset % p] for p in self.primes], np.uint64))

    def scale_up(self, ring: Ring, elements: RingArray) -> RingArray:
        """Return floor(q x / t) = -(q x mod t) / t modulo q, for x in a `ring` of size t."""
        remainder = ring.multiply(elements, ring.from_int(self.modulus))
        factor = -pow(2, -ring.bits, self.modulus)
        return self.reduce_limbs(remainder[:, None].view(np.uint32), factor)

    def scale_down(self, ring: Ring, residues: RingArray) -> RingArray:
        """Return the element of `ring` nearest to t x / q. Requires a distance of at most 0.49.

        It is (t x - z) / q modulo t, for the z = t x modulo q that is nearest to zero. By the
        Chinese remainder theorem z = q (sum of z_p / p - k), and floats give the integer k.
        """
        total = np.zeros(residues.shape[1], ring.dtype)
        fraction = np.zeros(residues.shape[1])
        for prime, row in zip(self.primes, residues, strict=True):
            factor = pow(self.modulus // prime, -1, prime) << ring.bits
            (z,) = RnsBasis([prime]).reduce_limbs(row[:, None].view(np.uint32), factor)
            fraction += z / prime
            inverse = ring.from_int(pow(prime, -1, 1 << ring.bits))
            total = ring.add(total, ring.multiply(ring.from_signed(z), inverse))
        return ring.subtract(ring.from_signed(np.rint(fraction).astype(np.uint64)), total)
