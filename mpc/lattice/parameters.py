"""Modulus sizes with headroom for noise flooding. docs/two-party.md derives them."""

from dataclasses import dataclass

from mpc.ring import Ring

PRIME_BITS = 60
LIMB_BITS = 48  # SEAL multiplies by a wider plaintext in limbs of this many bits.
MAX_TERMS = 1 << 19  # Plaintext coefficients that contribute to one result ciphertext.

# Their noise is expected below 2^_NOISE_GROWTH_BITS times the largest of them. Flooding noise is
# 2^_FLOOD_MARGIN_BITS times wider: 10^9 result coefficients are within 2^-40 of noiseless ones.
_NOISE_GROWTH_BITS = 20
_FLOOD_MARGIN_BITS = 70
_MOD_SWITCH_BITS = 22  # Headroom, so that rounding in a modulus switch preserves the message.


@dataclass(frozen=True)
class LatticeParameters:
    ring: Ring
    prime_count: int

    @staticmethod
    def select_for_product(ring: Ring, bits: int) -> LatticeParameters:
        """Return parameters for messages in `ring` times signed plaintexts of `bits` bits."""
        flood_bits = bits - 1 + _NOISE_GROWTH_BITS + _FLOOD_MARGIN_BITS
        return LatticeParameters(ring, -(-(ring.bits + 1 + flood_bits) // PRIME_BITS))

    @property
    def degree(self) -> int:
        """At degrees 8192 and 16384, SEAL allows 218 and 438 modulus bits for 128-bit security."""
        return 8192 if self.prime_count <= 3 else 16384

    @property
    def flood_bits(self) -> int:
        """The flooding noise spans half the gap between adjacent messages."""
        return PRIME_BITS * self.prime_count - self.ring.bits - 1

    @property
    def result_prime_count(self) -> int:
        return -(-(self.ring.bits + _MOD_SWITCH_BITS) // PRIME_BITS)
