"""Per-row arithmetic in Z128, for a loss that 64 bits cannot resolve."""

import math

import numpy as np

from mpc.backends import uint128
from mpc.protocols.compare import clamp_index
from mpc.protocols.multiply import multiply_cross, multiply_shares
from mpc.protocols.one_hot import expand_index
from mpc.protocols.truncate import truncate_shares
from mpc.ring import Z64, Z128, Floats
from mpc.session import Session
from mpc.shared import Shared, concatenate

PRECISE_BITS = 50
_POWER_COUNT = 73  # Index 0 represents zero, and index 72 represents 2^16 and above.
_MIN_EXPONENT = -56
_FACTOR_BITS = 54  # Fraction bits of each holder's factor of the mantissa.
_CONSTANT_BITS = 53  # Significant bits of a public factor.


def multiply_precise(session: Session, x: Shared, y: Shared) -> Shared:
    """Requires |x y| < 2^26. Two rounds and 88 bytes per element."""
    return truncate_shares(session, multiply_shares(session, x, y), PRECISE_BITS)


def scale_precise(session: Session, x: Shared, factor: float) -> Shared:
    """Return `x` times a public `factor` below 2^54. Requires |x| < 2^21. One round."""
    bits = min(max(_CONSTANT_BITS - math.frexp(factor)[1], 1), 64)
    return truncate_shares(session, x * round(math.ldexp(factor, bits)), bits)


def evaluate_polynomials(session: Session, x: Shared, coefficients: Floats) -> Shared:
    """Return (polynomials, elements), for public rows of `coefficients`, constant term first.

    Requires |x| <= 1 and values below 2^20. Cost: a product per element and degree.
    """
    degree, powers = coefficients.shape[1] - 1, x[None]
    while (count := powers.shape[0]) < degree:
        higher = multiply_precise(session, powers[: degree - count], powers[-1:])
        powers = concatenate([powers, higher])
    elements = uint128.from_float(coefficients, _CONSTANT_BITS)
    constants = uint128.shift_left(elements[:, :1], PRECISE_BITS)
    total = session.zeros(Z128, (len(elements), *x.shape)) + constants
    for power in range(degree):
        total += powers[power][None] * elements[:, power + 1, None]
    return truncate_shares(session, total, _CONSTANT_BITS)


def compute_exp2(session: Session, t: Shared, factor: Floats) -> Shared:
    """Return f0 f1 2^t, where holder i passes its private `factor` f_i >= 0 for each element.

    The method is `Exponential`'s, with a one-hot vector of 128 bits. Requires |t| < 2^18.
    The error is below 2^-49 of the result, plus 2^-50. From 2^16 up the result is some value
    between 2^16 and 2^20.
    """
    mantissa, exponent = np.frexp(factor)
    integer_part = uint128.shift_right(t.elements, PRECISE_BITS)["low"]
    k = session.wrap_share(Z64, integer_part + (exponent - 1).astype(np.uint64))
    index = clamp_index(session, k - _MIN_EXPONENT, 0, _POWER_COUNT)
    bits, sign = expand_index(session, index, 128)
    one_hot = uint128.pack_words(bits[0] & 2**64 - 2, bits[1] & 2 ** (_POWER_COUNT - 64) - 1)
    power = session.wrap_share(Z128, one_hot)
    fraction = (t.elements["low"] & 2**PRECISE_BITS - 1).view(np.int64) * 2.0**-PRECISE_BITS
    local_factor = uint128.from_float(np.exp2(fraction) * mantissa * sign, _FACTOR_BITS + 1)
    product = multiply_cross(session, session.wrap_share(Z128, local_factor))
    product = truncate_shares(session, product, 2 * _FACTOR_BITS - PRECISE_BITS)
    scaled = multiply_shares(session, product, -power if session.holder else power)
    return truncate_shares(session, scaled, -_MIN_EXPONENT)
