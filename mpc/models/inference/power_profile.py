"""The best power and its interval, from the opened profile log-likelihoods."""

import numpy as np
from scipy.special import logit

from mpc.ring import Floats

POWER_STEP = 1e-4  # The resolution of the estimated power.
CHI_SQUARED = 3.841458820694124  # 95%, one degree of freedom.


def interpolate_profile(scores: dict[float, float]) -> tuple[Floats, Floats]:
    """Return a grid and a spline of `scores` on it. Of two close powers, only the first is a knot.

    Scores fall away steeply towards 1 and 2, so the spline is in the logit of that interval.
    """
    from scipy.interpolate import CubicSpline  # Slow to import, and only a sweep needs it.

    knots: list[float] = []
    for power in scores:
        if all(abs(power - other) > 0.004 for other in knots):
            knots.append(power)
    knots.sort()
    grid = np.arange(round(knots[0] / POWER_STEP), round(knots[-1] / POWER_STEP) + 1) * POWER_STEP
    spline = CubicSpline(logit(np.subtract(knots, 1)), [scores[power] for power in knots])
    return grid, spline(logit(grid - 1))


def find_best_power(scores: dict[float, float]) -> float:
    grid, curve = interpolate_profile(scores)
    return round(float(grid[curve.argmax()]), 4)


def compute_power_interval(scores: dict[float, float]) -> tuple[float | None, float | None]:
    """Return the 95% profile-likelihood interval. A bound outside the fitted powers is None."""
    grid, curve = interpolate_profile(scores)
    first, last = np.flatnonzero(2 * (curve.max() - curve) <= CHI_SQUARED)[[0, -1]]
    return (
        round(float(grid[first]), 4) if first > 0 else None,
        round(float(grid[last]), 4) if last < len(grid) - 1 else None,
    )
