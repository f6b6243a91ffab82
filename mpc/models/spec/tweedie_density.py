"""The Tweedie log-likelihood terms that do not depend on X, computed by the label party.

The log-likelihood is -deviance / (2 dispersion) plus each row's log density at mean y. That is 0
where y = 0, and otherwise h(log L) - log y, where L = w y^(2-q) / (dispersion (2-q)) is the mean
number of claims in the compound Poisson sum. One table of h serves every row and dispersion.
"""

import numpy as np
from scipy.special import gammaln, logsumexp

from mpc.models.spec.response import Response
from mpc.ring import Floats

_STEP = 1 / 512  # The grid spacing in log L (table) and in log dispersion (search).
_KNOT_STRIDE = 8  # The series is summed at every eighth point.
_SEARCH_GRID = np.arange(round(-7 / _STEP), round(2 / _STEP)) * _STEP
_SERIES_LIMIT = 8.0  # Past this log L, the saddlepoint form and its 1 / L correction are exact.
_TERM_COUNT = 48
NEIGHBOUR_OFFSET = 10  # Indices this far apart are about 2% apart in dispersion.


def _sum_series(log_claims: Floats, shape: float) -> Floats:
    """Return h, the Poisson mixture of gamma densities, from the terms around its mode."""
    claims = np.exp(log_claims)[:, None]
    stride = np.maximum(1, np.floor(np.sqrt(claims / (1 + shape)) / 1.5))
    first = np.maximum(1, np.round(claims) - stride * (_TERM_COUNT // 2))
    count = first + stride * np.arange(_TERM_COUNT)
    terms = count * (np.log(claims) * (1 + shape) + shape * np.log(shape))
    terms -= gammaln(count + 1) + gammaln(count * shape) + claims * (1 + shape)
    result: Floats = logsumexp(terms, axis=1) + np.log(stride[:, 0])
    return result


def _compute_log_density(log_claims: Floats, shape: float) -> Floats:
    clipped = np.minimum(log_claims, _SERIES_LIMIT)
    constant = np.log(shape / (2 * np.pi * (1 + shape))) / 2
    correction = _sum_series(clipped, shape) - clipped / 2 - constant
    result: Floats = log_claims / 2 + constant + correction * np.exp(clipped - log_claims)
    return result


class TweedieDensity:
    """The log density, for dispersions from e^-7 to e^2 times `initial_dispersion`."""

    def __init__(self, response: Response, q: float, initial_dispersion: float) -> None:
        from scipy.interpolate import CubicSpline  # Slow to import, and only a sweep needs it.

        self._initial_dispersion = initial_dispersion
        self._positive = response.used & (response.y > 0)
        self._logs = np.log(response.y[self._positive])
        weights = response.weights[self._positive]
        base = np.log(weights / (initial_dispersion * (2 - q))) + (2 - q) * self._logs
        position = (base - base.min()) / _STEP
        self._cell_indices = position.astype(np.intp)
        self._fractions = position - self._cell_indices
        self._cell_count = int(self._cell_indices.max()) + 2
        point_count = self._cell_count + len(_SEARCH_GRID) + _KNOT_STRIDE
        grid = base.min() - _SEARCH_GRID[-1] + _STEP * np.arange(point_count)
        knots = grid[::_KNOT_STRIDE]
        self._table = CubicSpline(knots, _compute_log_density(knots, (2 - q) / (q - 1)))(grid)

    def find_best_index(self, deviance: float, positive_count: int) -> int:
        """Return the index of the maximum-likelihood dispersion for `deviance`.

        The local rows with y > 0 are reweighted to total `positive_count`.
        """
        histogram = np.bincount(self._cell_indices, 1 - self._fractions, self._cell_count)
        histogram += np.bincount(self._cell_indices + 1, self._fractions, self._cell_count)
        totals = np.correlate(self._table, histogram)[: len(_SEARCH_GRID)][::-1]
        losses = deviance / (2 * self._initial_dispersion * np.exp(_SEARCH_GRID))
        scores = totals * (positive_count / len(self._cell_indices)) - losses
        max_index = len(_SEARCH_GRID) - 1 - NEIGHBOUR_OFFSET
        return int(np.clip(scores.argmax(), NEIGHBOUR_OFFSET, max_index))

    def get_dispersion(self, index: int) -> float:
        return float(self._initial_dispersion * np.exp(_SEARCH_GRID[index]))

    def compute_row_densities(self, index: int) -> Floats:
        """Return each row's log density at mean y, for the dispersion at `index`."""
        cell_indices = self._cell_indices + (len(_SEARCH_GRID) - 1 - index)
        below, above = self._table[cell_indices], self._table[cell_indices + 1]
        values = np.zeros(len(self._positive))
        values[self._positive] = below + self._fractions * (above - below) - self._logs
        return values
