"""The noise on each step that is revealed to sites. docs/rows.md has the security argument.

A row's effect on a Newton step is proportional to the distance from the optimum, which the step
estimates. The noise is therefore a constant fraction of the step's size, which shows no leverage.
Sizes are root mean squares over the coefficients, in the metric of the pooled Hessian H.
"""

import math
from functools import partial

import numpy as np
from scipy.special import ndtri

from mpc.protocols.compare import convert_bits
from mpc.protocols.fixed_point import FRACTION_BITS, SharedFixedPoint, concatenate
from mpc.protocols.magnitude import Magnitude
from mpc.protocols.multiply import multiply_shares
from mpc.randomness import PseudorandomGenerator
from mpc.ring import BITS, Z128, Floats, Shape

NOISE_RATIO = 1 / 8  # The noise's size over the step's, for an expectile.
MAX_SMOOTH_NOISE = 1 / 16  # For a GLM, in standard errors of the null model.
SPHERICAL_RATIO = 4  # The spherical part's size over that of the part with covariance H^-1.
DECREMENT_BITS = 20  # Extra fraction bits, since the decrement is the square of a small step.


def draw_normal(stream: PseudorandomGenerator, shape: Shape) -> Floats:
    values: Floats = ndtri((stream.draw_array(shape, np.uint32) + 0.5) * 2.0**-32)
    return values


def randomize_sign(values: SharedFixedPoint) -> SharedFixedPoint:
    """Multiply `values` by 1 or -1. The sign is the XOR of a private bit from each holder."""
    session = values.session
    share = session.wrap_share(BITS, (session.draw_noise((1,)) & 1).astype(BITS.dtype))
    task = session.scheduler.schedule_task(lambda: convert_bits.coroutine(session, share, Z128))
    bit = SharedFixedPoint(session, task, (1,))
    return values - values.map_shares(partial(multiply_shares.coroutine, session), bit) * 2


class StepSize:
    """The secret binary exponents of Newton's decrement, score @ step, and of H's mean diagonal."""

    def __init__(
        self, score: SharedFixedPoint, step: SharedFixedPoint, hessian: SharedFixedPoint
    ) -> None:
        self._column_count = score.shape[0]
        products = score.map_shares(partial(multiply_shares.coroutine, score.session), step)
        decrement = products.sum().ldexp(DECREMENT_BITS - FRACTION_BITS)
        mean_diagonal = hessian.rearrange_elements(np.diagonal).sum() * (1 / self._column_count)
        self._magnitude = Magnitude(concatenate([decrement, mean_diagonal]))

    def get_reciprocal(self) -> SharedFixedPoint:
        """Return a lower bound on 2^-DECREMENT_BITS / decrement."""
        return self._magnitude.scale[:1]

    def scale_noise(
        self, shaped: SharedFixedPoint, spherical: SharedFixedPoint, tau_count: int, *, smooth: bool
    ) -> SharedFixedPoint:
        """Mix draws from N(0, H^-1) and N(0, I), and scale them to the step.

        More taus reveal more draws, so the spherical part grows with `tau_count`.
        A site knows its own term of `shaped`, so without a secret sign it could regress the noise
        on that term and estimate H^-1.
        With a `smooth` loss, a row's effect and the noise are of second order in the step.
        """
        ratio = SPHERICAL_RATIO * tau_count**0.25

        def compute_scale(exponent: Floats) -> Floats:
            size = np.sqrt(np.exp2(exponent - 0.5 - DECREMENT_BITS) / self._column_count)
            noise = NOISE_RATIO * size
            if smooth:
                noise = np.minimum(noise * size, MAX_SMOOTH_NOISE)
            scale: Floats = noise / math.hypot(1, ratio)
            return scale

        magnitude = self._magnitude
        spherical_scale = magnitude.evaluate_function(lambda e: ratio * np.exp2((0.5 - e) / 2))[1:]
        mixture = randomize_sign(shaped) + spherical * spherical_scale
        return mixture * magnitude.evaluate_function(compute_scale)[:1]
