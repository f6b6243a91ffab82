"""The tests and intervals of a fit's table, against SciPy's distributions."""

import math

import numpy as np
import pytest
from scipy import stats

from ssglm.results.wald import compute_wald_columns


@pytest.mark.parametrize("df", [1, 2, 7, 300, 1999, 2001, 10**6, 10**8, math.inf])
def test_tails_and_quantiles(df):
    reference = stats.norm() if math.isinf(df) else stats.t(df)
    statistics = [0, *np.geomspace(1e-4, 30, 60).tolist(), -1.73, 1.74, math.inf]
    expected = 2 * reference.sf(np.abs(statistics))
    for level in (0.01, 0.5, 0.95, 0.9999):
        columns = compute_wald_columns(statistics, [1.0] * len(statistics), df, level, "identity")
        assert columns["p_value"] == pytest.approx(expected, rel=1e-7, abs=0)
        assert columns["upper"][0] == pytest.approx(reference.isf((1 - level) / 2), rel=1e-8)


def test_undefined_statistics_are_nan():
    columns = compute_wald_columns([None, 1.0, 0.0, 1e4], [None, None, 0.0, 0.0], 5, 0.95, "log")
    np.testing.assert_array_equal(columns["p_value"], [math.nan, math.nan, math.nan, 0])
    saturated = compute_wald_columns([1.0], [1.0], 0, 0.95, "identity")
    assert np.isnan([saturated["p_value"], saturated["lower"]]).all()
