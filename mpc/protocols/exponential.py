"""2^t on shares, with no polynomial.

Each holder splits its share of t into integer and fraction parts, so 2^t = 2^k 2^u0 2^u1. The last
two factors are private to the holders and take one product. The one-hot vector at k, read as a
64-bit integer, is 2^k itself.
"""

import numpy as np

from mpc.precision import LINEAR_BITS, ROW_BITS
from mpc.protocols.compare import clamp_index
from mpc.protocols.multiply import multiply_cross, multiply_shares
from mpc.protocols.one_hot import OneHotSelector
from mpc.protocols.truncate import truncate_shares
from mpc.ring import Z64, Floats, encode_fixed
from mpc.scheduler import ProtocolCoroutine
from mpc.session import Session
from mpc.shared import Shared

_POWER_COUNT = 40  # k = 0 represents zero, and k = 39 represents 2^16 and above.
_MIN_EXPONENT = -23
_PRODUCT_BITS = 54  # Fraction bits of 2^u0 2^u1, which is below 4.
_FACTOR_BITS = 30  # Each factor is up to 2^28, and has a sign.
_MANTISSA_BITS = 22  # The maximum that fits beside the powers, as the result is unsigned.
_DROPPED_BITS = _MANTISSA_BITS - _MIN_EXPONENT - ROW_BITS
_RANGE_OFFSET = (1 << 62) - (1 << _DROPPED_BITS)


class Exponential:
    """Computes 2^t for a vector `t` with LINEAR_BITS, times each holder's private 0/1 `row_mask`.

    Where `switch`, a shared 0 or 1 in Z8, is 0, so is the result.
    Requires |t| < 2^17 - 64. Below 2^-21 the result may be 0. From 2^16 up it is some value between
    2^16 and 2^18: it never wraps.
    Cost, with `compute_values`: eight rounds and about 120 bytes per element.
    """

    def __init__(
        self,
        session: Session,
        t: Shared,
        row_mask: Floats | float = 1.0,
        switch: Shared | None = None,
    ) -> None:
        self._session = session
        t = t - (_MIN_EXPONENT << LINEAR_BITS)
        selector = OneHotSelector(session, 64, t.shape[0])
        fraction = (t.elements & 2**LINEAR_BITS - 1).view(np.int64) * 2.0**-LINEAR_BITS
        self._factor = np.exp2(fraction + _PRODUCT_BITS / 2) * selector.sign * row_mask
        # Runs in the same rounds as `clamp_index`.
        self._mantissa = session.scheduler.schedule_task(self._multiply_factors)
        index = clamp_index(session, t, LINEAR_BITS, _POWER_COUNT, switch)
        power = selector.rotate_to(index)[0] & 2**_POWER_COUNT - 2
        # Prevents the maximum from rounding to 2^63.
        power -= power >> _POWER_COUNT - 1 << _POWER_COUNT - 23
        self._power = t.with_elements(-power if session.holder else power)

    def _multiply_factors(self) -> ProtocolCoroutine[Shared]:
        session = self._session
        local = session.wrap_share(Z64, encode_fixed(self._factor, 0))
        product = yield from multiply_cross.coroutine(session, local, _FACTOR_BITS)
        shift_bits = _PRODUCT_BITS - _MANTISSA_BITS
        return (yield from truncate_shares.coroutine(session, product, shift_bits))

    def compute_values(self) -> Shared:
        """Return 2^t with ROW_BITS. The error is unbiased and below 2^-21 (2^t + 1/2)."""
        session = self._session
        mantissa = session.scheduler.wait_for(self._mantissa)
        scaled = multiply_shares(session, mantissa, self._power, bits=_POWER_COUNT + 1)
        truncated = truncate_shares(session, scaled - _RANGE_OFFSET, _DROPPED_BITS)
        return truncated + (_RANGE_OFFSET >> _DROPPED_BITS)
