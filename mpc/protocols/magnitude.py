"""Secret binary exponents, for reciprocals and for releasing results as floating-point numbers."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np

from mpc import shared
from mpc.backends import uint128
from mpc.disclosure import ANALYST, Disclosure
from mpc.protocols.compare import compare_less_than, convert_bits
from mpc.protocols.fixed_point import FRACTION_BITS, SharedFixedPoint, concatenate, stack
from mpc.protocols.multiply import multiply_shares
from mpc.protocols.reveal import reveal_shares
from mpc.ring import Z128, Floats, RingArray
from mpc.scheduler import ProtocolCoroutine
from mpc.shared import Shared

_MIN_EXPONENT = -40
_COARSE_BITS = 20
_BATCH_SIZE = 2048  # Bounds memory: each number is compared with 170 thresholds.


class Magnitude:
    """Finds the e with 1/2 <= |x| 2^-e <= 1, for a vector `x` with 2^-41 <= |x| < 2^44.

    Smaller values get e = -40, as do negative ones unless `signed`; `nonzero` is an unscaled 0 for
    those and 1 otherwise. e is a multiple of 1 / `subdivisions`, and |x| 2^-e that much nearer 1.
    Cost: four rounds for one number, and up to seven.
    """

    def __init__(self, x: SharedFixedPoint, *, signed: bool = False, subdivisions: int = 1) -> None:
        session = x.session
        numerators = np.arange(_MIN_EXPONENT * subdivisions, FRACTION_BITS * subdivisions + 1)
        self._exponents = numerators / subdivisions
        powers = np.exp2(self._exponents - 1 / subdivisions)
        bounds = np.concatenate([powers, -powers]) if signed else powers
        thresholds = uint128.from_float(bounds, FRACTION_BITS)

        def compare_thresholds(shares: Shared) -> ProtocolCoroutine[Shared]:
            is_less = yield from compare_less_than.coroutine(session, shares, thresholds)
            reached = is_less[: len(powers)] + 1
            if signed:
                reached += is_less[len(powers) :]
            return (yield from convert_bits.coroutine(session, reached, Z128))

        indicators = x.map_shares(compare_thresholds, shape=(len(powers), *x.shape))
        self.nonzero, self._indicators = indicators[0], indicators[1:].T

    def evaluate_function(self, function: Callable[[Floats], Floats]) -> SharedFixedPoint:
        """Return the public `function` of e, computed locally."""
        values = uint128.from_float(function(self._exponents), FRACTION_BITS)
        increments = uint128.subtract(values[1:], values[:-1])
        total = self._indicators.map_shares(lambda x: x * increments).sum()
        return total.map_shares(lambda x: x + values[:1])

    @property
    def scale(self) -> SharedFixedPoint:
        """The factor 2^-e."""
        return self.evaluate_function(lambda e: np.exp2(-e))

    @property
    def exponent(self) -> SharedFixedPoint:
        return self.evaluate_function(lambda e: e)


def compute_reciprocal(x: SharedFixedPoint, step_count: int = 4) -> SharedFixedPoint:
    """Return 1/x for a vector with 2^-38 < x < 2^44, with relative error 9^-(2^step_count)."""
    return divide_shares(None, x, step_count)


def divide_shares(
    numerator: SharedFixedPoint | None, x: SharedFixedPoint, step_count: int
) -> SharedFixedPoint:
    """Return `numerator` / `x` in no more rounds than the reciprocal alone takes (Goldschmidt).

    The initial guess comes from x's magnitude. For a scalar, a finer guess replaces one step.
    """
    subdivisions = 4 if x.shape == (1,) else 1
    guess = Magnitude(x, subdivisions=subdivisions).evaluate_function(
        lambda e: np.exp2(1 - e) / (1 + 2 ** (-1 / subdivisions))
    )
    result, error = guess if numerator is None else numerator * guess, None
    for _ in range(step_count + (subdivisions == 1)):
        error = 1 - x * guess if error is None else error * error
        result += result * error
    return result


def encode_floats(
    values: SharedFixedPoint, exponents: SharedFixedPoint, bits: int | None = None
) -> SharedFixedPoint:
    """Encode each x 2^e as a mantissa and exponent that reveal neither x nor its owner's secret e.

    x is normalised, and each holder adds private noise below the last bit: the trailing zeros of a
    small normalised x would otherwise reveal how the exponent was split. Both parts are zero if |x|
    < 2^-41. The mantissa is rounded to `bits`, if given.
    """
    session, magnitude = values.session, Magnitude(values, signed=True)
    scale = magnitude.scale
    local = session.draw_noise(values.shape).view(np.int64) >> 64 - FRACTION_BITS
    noise_shares = session.wrap_share(Z128, uint128.from_signed(local.view(np.uint64)))
    noise, half_shift = SharedFixedPoint(session, noise_shares), -FRACTION_BITS // 2
    mantissa = values * scale + (scale.ldexp(half_shift) * noise).ldexp(half_shift)
    if bits is not None:
        mantissa = mantissa.round_to_bits(bits)
    stacked = stack([mantissa, magnitude.exponent + exponents])
    multiply = partial(multiply_shares.coroutine, session)
    return stacked.map_shares(multiply, magnitude.nonzero[None]).T


def decode_floats(elements: RingArray) -> Floats:
    """Decode the opened output of `encode_floats`."""
    mantissa, exponent = uint128.to_float(elements, FRACTION_BITS).T
    values: Floats = np.ldexp(mantissa, np.rint(exponent).astype(np.int32))
    return values


def release_floats(
    results: Mapping[Disclosure, tuple[SharedFixedPoint, SharedFixedPoint]],
    coarse: Collection[Disclosure] = (),
) -> None:
    """Reveal each (x, e) in `results` to the analyst as the floats x 2^e.

    Those in `coarse` keep six digits: a sum's low bits would reveal which rows it includes.
    """
    for bits in (None, _COARSE_BITS):
        selected = {kind: pair for kind, pair in results.items() if (kind in coarse) == bool(bits)}
        if not selected:
            continue
        values, exponents = (concatenate(part) for part in zip(*selected.values(), strict=True))
        batches = (slice(k, k + _BATCH_SIZE) for k in range(0, values.shape[0], _BATCH_SIZE))
        encoded = [encode_floats(values[batch], exponents[batch], bits).shares for batch in batches]
        floats = shared.concatenate(encoded)
        start = 0
        for disclosure, (x, _) in selected.items():
            reveal_shares(values.session, floats[start : start + x.shape[0]], disclosure, [ANALYST])
            start += x.shape[0]
