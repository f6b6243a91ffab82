"""Row-split deviances whose terms could cancel, against 60-digit decimal arithmetic."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy.special import expit

from support.sites import fit_rows


def assert_deviance(fit, compute_half_deviance, y, means, weights):
    with localcontext(prec=60):
        rows = (map(Decimal, row) for row in np.column_stack([y, means, weights]).tolist())
        expected = sum(2 * w * compute_half_deviance(value, mean) for value, mean, w in rows)
    assert fit.converged
    assert fit.deviance == pytest.approx(float(expected), rel=1e-6)


def compute_linear(fit, x):
    return fit.coefficients[0] + x @ fit.coefficients[1:]


@pytest.mark.parametrize(
    ("power", "first_response"), [(1 + 1e-13, 0), (1.00001, 1), (2 - 1e-13, 1)]
)
def test_a_tweedie_power_near_1_or_2(power, first_response):
    x, y = np.c_[np.arange(6), [0, 1, 1, 0, 1, 0]], np.array([first_response, 4, 2, 3, 9, 7.0])
    fit, q = fit_rows(x, y, "tweedie", power=power), Decimal(power)

    def compute_half_deviance(y, mean):
        saturated = y ** (2 - q) / ((1 - q) * (2 - q))
        return saturated - y * mean ** (1 - q) / (1 - q) + mean ** (2 - q) / (2 - q)

    assert_deviance(fit, compute_half_deviance, y, np.exp(compute_linear(fit, x)), np.ones(6))


def test_rare_events_in_a_billion_trials():
    x, trials = np.c_[[0, 0, 1, 1], [0, 1, 0, 1]], np.full(4, 1e9)
    y = np.array([11, 19, 23, 17]) / trials
    fit = fit_rows(x, y, "bernoulli", weights=trials)

    def compute_half_deviance(y, mean):
        return y * (y / mean).ln() + (1 - y) * ((1 - y) / (1 - mean)).ln()

    assert_deviance(fit, compute_half_deviance, y, expit(compute_linear(fit, x)), trials)


@pytest.mark.parametrize(("largest_offset", "largest_weight"), [(20, 1), (0, 1e9)])
def test_poisson_with_wide_offsets_or_one_large_weight(largest_offset, largest_weight):
    rng = np.random.default_rng(0)
    x, offset = rng.normal(size=(200, 2)), rng.uniform(0, largest_offset, 200)
    y, weights = 1 + rng.poisson(np.exp(offset + x[:, 0] / 3)), np.r_[largest_weight, np.ones(199)]
    fit = fit_rows(x, y, "poisson", offset, weights)
    means = np.exp(offset + compute_linear(fit, x))
    assert_deviance(fit, lambda y, mean: y * (y / mean).ln() - y + mean, y, means, weights)
