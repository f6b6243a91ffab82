"""On ill-conditioned data, a fit matches the reference or flags the affected terms."""

import numpy as np
import pytest

from mpc.errors import InputError
from support.cluster import fit_glm
from support.reference import (
    FAMILIES,
    assert_matches,
    draw_response,
    fit_reference,
    minimize_gamma_loss,
    simulate_data,
)


def fit_single_block(x, y, family, **options):
    """Fit with all of `x` at one party and only the response at the label party."""
    return fit_glm([np.empty((len(y), 0)), x], y, family, **options)


def stack_groups(*values):
    return np.repeat(np.arange(len(values)), [len(v) for v in values]), np.concatenate(values)


@pytest.mark.parametrize(("low", "step"), [(0, 1), (0, 1e6), (1e9, 1), (0, 1e-12), (1.7e18, 1e15)])
def test_logistic_fit_is_exact_in_any_units(low, step):
    x, y = stack_groups(np.arange(1000) < 10, np.arange(1000) < 50)
    result = fit_single_block(low + step * x, y, "bernoulli")
    slope, base = np.log(50 / 950) - np.log(10 / 990), np.log(10 / 990)
    assert result.converged
    assert result.coefficients[1] * step == pytest.approx(slope, abs=1e-5)
    assert result.coefficients[0] + low * result.coefficients[1] == pytest.approx(base, abs=1e-3)
    error = np.sqrt(1 / 10 + 1 / 990 + 1 / 50 + 1 / 950)
    assert result.std_errors[1] * step == pytest.approx(error, rel=1e-3)


def test_no_penalty_by_default():
    result = fit_single_block(*stack_groups([1, 2, 3], [4, 6, 8]), "poisson")
    np.testing.assert_allclose(result.coefficients, np.log([2, 3]), atol=1e-5)


@pytest.mark.parametrize("power", [1.1, 1.5, 1.9])
@pytest.mark.parametrize("options", [{}, {"solver": "sgd"}, {"solver": "sgd", "irls_steps": 0}])
def test_tweedie_gradient(power, options):
    result = fit_single_block(
        *stack_groups([0, 0, 0, 400], [0, 0, 0, 1200]), "tweedie", power=power, **options
    )
    assert result.converged
    np.testing.assert_allclose(
        result.coefficients, np.log([100, 3]), atol=0.01 if options else 1e-4
    )


@pytest.mark.parametrize("unit", [1e-30, 1, 1e6, 1e30])
def test_gamma_in_any_units(unit):
    x, y = stack_groups([1, 3], [4, 8])
    result = fit_single_block(x, y * unit, "gamma")
    np.testing.assert_allclose(result.coefficients, np.log([2 * unit, 3]), atol=1e-5)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1e-12), (1e9, 1), (0, 1e40)])
def test_gaussian_in_any_units(shift, unit):
    x, y, _ = simulate_data("gaussian")
    reference = fit_reference(x, y, "gaussian")
    result = fit_single_block(x, shift + unit * y, "gaussian")
    result.coefficients[0] -= shift
    result.coefficients, result.std_errors = result.coefficients / unit, result.std_errors / unit
    result.deviance /= unit**2
    assert_matches(result, reference)


def test_complete_separation_is_detected():
    x, y = [-3, -2, -1, 1, 2, 3], [0, 0, 0, 1, 1, 1]
    for options in ({}, {"solver": "sgd"}, {"solver": "sgd", "std_errors": False}):
        assert fit_single_block(x, y, "bernoulli", **options).stop == "separation"
    penalised = fit_single_block(x, y, "bernoulli", l2=0.1)
    slope = penalised.coefficients[1]
    assert penalised.converged
    assert np.mean(x * (y - 1 / (1 + np.exp(-slope * np.array(x))))) == pytest.approx(
        0.1 * slope, rel=1e-4
    )


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "tweedie"])
@pytest.mark.parametrize("size", [8, 1500, 4500])
def test_level_without_events_is_flagged(family, size):
    x, y, _ = simulate_data(family, 5000, 3)
    level = np.arange(5000) < size
    y[level] = 0
    result = fit_glm([x[:, :2], np.column_stack([level, x[:, 2]])], y, family)
    assert result.stop == "separation" or size > 4000  # Its weights underflow first.
    assert list(result.flagged) == [False, False, False, True, False]
    reference = fit_reference(x[~level], y[~level], family)
    unflagged = ~result.flagged
    assert np.max(np.abs(result.coefficients[unflagged] - reference.params) / reference.bse) < 0.01
    dispersion = reference.scale * (reference.df_resid / (5000 - 5) if family == "tweedie" else 1)
    np.testing.assert_allclose(
        result.std_errors[unflagged],
        reference.bse * np.sqrt(dispersion / reference.scale),
        rtol=1e-3,
    )


@pytest.mark.parametrize("options", [{}, {"irls_steps": 0}, {"std_errors": False}])
def test_sgd_does_not_converge_on_a_separated_level(options):
    x, y, _ = simulate_data("poisson", 1000, 2)
    level = np.arange(1000) < 8
    result = fit_glm([x, level], y * ~level, "poisson", solver="sgd", **options)
    assert result.stop == ("limit" if "std_errors" in options else "separation")


@pytest.mark.parametrize(
    ("family", "ratio"), [("poisson", 20), ("poisson", 3000), ("gamma", 1000), ("gamma", 0.001)]
)
def test_rare_level_matches_reference(family, ratio):
    rng = np.random.default_rng(3)
    x = np.column_stack([rng.normal(size=200_000), np.arange(200_000) < 5])
    true_beta = np.array([0, 0.2, np.log(ratio)])
    y = draw_response(rng, family, x @ true_beta[1:] - (2 if family == "poisson" else 0))
    start = np.add(true_beta, [-2 if family == "poisson" else np.log(1000), 0, 0])
    assert_matches(fit_glm([x[:, 0], x[:, 1]], y, family), fit_reference(x, y, family, start=start))


@pytest.mark.parametrize("family", FAMILIES)
def test_aliased_within_and_across_parties(family):
    x, y, _ = simulate_data(family, 2000, 4)
    rare = np.arange(2000) < 3
    y[:3] = y.max(), y.min(), y.max()
    first = np.column_stack([x[:, 0], np.full(2000, 7.0), x[:, 1], x[:, 0] - x[:, 1], rare])
    second = np.column_stack([2 * x[:, 0] + 1, x[:, 2]])
    third = np.column_stack([x[:, 2] + x[:, 1] + 50 * rare, x[:, 3], rare])
    result = fit_glm([first, second, third], y, family)
    assert result.kept == [0, 1, 3, 5, 7, 9]
    assert_matches(result, fit_reference(np.column_stack([x[:, :2], rare, x[:, 2:]]), y, family))


@pytest.mark.parametrize("family", ["bernoulli", "gamma"])
@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4, 1e-5, 3e-6])
def test_nearly_collinear_across_parties(family, gap):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(5000, 1)) + gap * rng.normal(size=(5000, 2))
    y = draw_response(rng, family, 0.5 * x[:, 0])
    try:
        result = fit_glm([x[:, 0], x[:, 1]], y, family)
    except Exception as error:
        assert gap < 1e-5 and "nearly collinear" in str(error)  # noqa: PT017, PT018
        return
    if gap >= 1e-3 or (result.converged and len(result.kept) == 3):
        reference = fit_reference(x, y, family)
        assert result.converged
        assert np.max(np.abs(result.coefficients - reference.params) / reference.bse) < 0.01
        np.testing.assert_allclose(result.std_errors, reference.bse, rtol=1e-3)


def test_nearly_collinear_within_a_party():
    rng = np.random.default_rng(5)
    year = rng.uniform(2000, 2020, 3000)
    y = draw_response(rng, "poisson", (year - 2010) / 10)
    result = fit_single_block(np.column_stack([year, year**2, year**3]), y, "poisson")
    centred = fit_reference(np.column_stack([(year - 2010) ** k for k in (1, 2, 3)]), y, "poisson")
    assert result.converged
    assert result.coefficients[3] == pytest.approx(centred.params[3], abs=1e-3 * centred.bse[3])
    assert result.std_errors[3] == pytest.approx(centred.bse[3], rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("outlier", [30, 1e3, 1e4, 1e6, 1e9, 1e30])
def test_extreme_leverage_matches_reference_or_is_flagged(family, outlier):
    rng = np.random.default_rng(6)
    x = rng.normal(size=(3000, 2))
    y = draw_response(rng, family, 0.4 * x[:, 0] - 0.3 * x[:, 1])
    x[0, 1] = outlier
    if family in ("bernoulli", "poisson", "tweedie"):
        y[0] = 0  # The outlier agrees with the slope, so its weight vanishes.
        reference = (
            fit_reference(x[1:], y[1:], family) if outlier > 30 else fit_reference(x, y, family)
        )
        unit = 1
    else:
        unit = outlier
        start = minimize_gamma_loss(x / [1, unit], y) if family == "gamma" else None
        reference = fit_reference(
            x / [1, unit], y, family, start=start, steps=1 if family == "gamma" else 300
        )
    result = fit_glm([x[:, 0], x[:, 1]], y, family)
    if result.converged or outlier <= 1e3:
        assert result.converged
        errors = (result.coefficients * [1, 1, unit] - reference.params) / reference.bse
        assert np.abs(errors).max() < 0.01
        np.testing.assert_allclose(result.std_errors * [1, 1, unit], reference.bse, rtol=1e-3)
    else:
        assert result.flagged[2]


@pytest.mark.parametrize(
    ("family", "noise_scale"),
    [("poisson", 1e-2), ("poisson", 1e-3), ("gamma", 1e-2), ("gamma", 1e-3), ("gaussian", 1e-3)],
)
def test_low_noise_fit_matches_reference(family, noise_scale):
    rng = np.random.default_rng(7)
    x = np.column_stack([rng.normal(size=300), rng.random(300) < 0.5])
    mean = np.exp(x @ [0.3, 0.5]) if family != "gaussian" else x @ [0.3, 0.5]
    y = (
        rng.poisson(mean / noise_scale**2)
        if family == "poisson"
        else mean + noise_scale * mean ** (family == "gamma") * rng.normal(size=300)
    )
    result, reference = fit_glm([x[:, 0], x[:, 1]], y, family), fit_reference(x, y, family)
    assert result.converged
    assert np.max(np.abs(result.coefficients - reference.params) / reference.bse) < 0.01
    np.testing.assert_allclose(result.std_errors, reference.bse, rtol=1e-3)
    assert result.deviance == pytest.approx(reference.deviance, rel=1e-4)


@pytest.mark.parametrize("family", ["gamma", "gaussian"])
def test_exact_fit_is_reported_as_not_converged(family):
    x = np.random.default_rng(8).normal(size=(50, 2))
    y = np.exp(1 + x @ [0.3, 0.5]) if family == "gamma" else 1 + x @ [0.3, 0.5]
    result = fit_glm([x[:, 0], x[:, 1]], y, family)
    assert not result.converged
    np.testing.assert_allclose(result.coefficients, [1, 0.3, 0.5], atol=1e-5)


def test_saturated_model_recovers_coefficients():
    counts = fit_single_block([0, 1], [3, 12], "poisson")
    assert counts.converged
    np.testing.assert_allclose(counts.coefficients, np.log([3, 4]), atol=1e-5)
    assert counts.deviance < 1e-6
    costs = fit_glm([[[0, 5], [1, 2]], [4, 9]], [3, 12], "gamma")
    assert costs.kept == [0, 1]
    np.testing.assert_allclose(costs.coefficients, np.log([3, 4]), atol=1e-5)
    assert np.isnan(costs.std_errors).all()


def test_single_row_fits_only_the_intercept():
    result = fit_single_block([2.0], [5], "poisson")
    assert result.kept == [0]
    assert result.coefficients[0] == pytest.approx(np.log(5), abs=1e-5)


@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie"])
def test_means_over_orders_of_magnitude(family):
    rng = np.random.default_rng(9)
    x = rng.normal(size=(4000, 2))
    y = draw_response(rng, family, x @ [2.0, -1.5])
    start = [0 if family == "poisson" else 6, 2, -1.5]
    assert_matches(fit_glm([x[:, 0], x[:, 1]], y, family), fit_reference(x, y, family, start=start))


@pytest.mark.parametrize(
    ("family", "filtering_party", "removed_fraction", "options"),
    [
        ("gaussian", 0, 0.05, {}),
        ("poisson", 0, 0.8, {}),
        ("bernoulli", 2, 0.3, {}),
        ("gamma", 2, 0.3, {"holdout": 0.2}),
        ("poisson", 0, 0.3, {"intercept": False}),
    ],
)
def test_sentinels_in_rows_that_another_party_removes(
    family, filtering_party, removed_fraction, options
):
    x, y, rng = simulate_data(family, 1500, 4)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    keep = rng.random(1500) > removed_fraction
    x[~keep, 1] = rng.choice([9999999, -99999, 1e30], (~keep).sum())
    x[~keep, 2] = 99999
    if filtering_party and family != "bernoulli":
        y[~keep] = 1e12
    result = fit_glm(
        [x[:, 0], x[:, 1:3], x[:, 3]], y, family, keep={filtering_party: keep}, **options
    )
    rows = result.order[: 1200 if "holdout" in options else None]
    rows = rows[keep[rows]]
    assert_matches(
        result, fit_reference(x[rows], y[rows], family, intercept="intercept" not in options)
    )
    assert "holdout" not in options or result.holdout.rmse > 0


@pytest.mark.parametrize("intercept", [True, False])
def test_term_dominated_by_removed_rows_is_rejected_not_aliased(intercept):
    x, y, rng = simulate_data("poisson", 1500, 2)
    keep = rng.random(1500) < 0.5
    x[:, 1] = np.where(keep, rng.normal(size=1500), rng.uniform(0, 1e8, 1500))
    with pytest.raises(InputError, match="too extreme in the rows that other parties remove"):
        fit_glm([x[:, 0], x[:, 1]], y, "poisson", keep={0: keep}, intercept=intercept)


def test_terms_that_a_secret_filter_makes_constant_or_equal_are_aliased():
    x, y, rng = simulate_data("poisson", 1500, 2)
    keep = rng.random(1500) < 0.5
    other_columns = np.where(keep, [np.full(1500, 3), x[:, 0]], rng.normal(size=(2, 1500))).T
    result = fit_glm(
        [x[:, 0], np.column_stack([other_columns, x[:, 1]])], y, "poisson", keep={0: keep}
    )
    assert result.kept == [0, 1, 4]
    assert_matches(result, fit_reference(x[keep], y[keep], "poisson"))


@pytest.mark.parametrize("value", [200, 9999999, 1e200])
def test_extreme_holdout_row_does_not_affect_the_fit(value):
    x, y, _ = simulate_data("gaussian", 1000, 2)
    x[:, 1] = (x[:, 1] - x[:, 1].mean()) / x[:, 1].std()
    train, holdout = np.split(np.random.default_rng(0).permutation(1000), [800])
    x[holdout[0], 1] = value
    result = fit_glm([x[:, 0], x[:, 1]], y, "gaussian", holdout=0.2)
    reference = fit_reference(x[train], y[train], "gaussian")
    assert_matches(result, reference)
    if value == 200:
        errors = y[holdout] - reference.params[0] - x[holdout] @ reference.params[1:]
        assert result.holdout.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    else:
        assert result.holdout.rmse is None


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
@pytest.mark.parametrize("value", [9999999, 1e12])
def test_extreme_holdout_response_matches_reference_if_converged(family, value):
    x, y, _ = simulate_data(family, 1000, 2)
    train, holdout = np.split(np.random.default_rng(0).permutation(1000), [800])
    y[holdout[0]] = value
    result = fit_glm([x[:, 0], x[:, 1]], y, family, holdout=0.2)
    if result.converged:
        reference = fit_reference(x[train], y[train], family)
        assert np.max(np.abs(result.coefficients - reference.params) / reference.bse) < 0.01
        np.testing.assert_allclose(result.std_errors, reference.bse, rtol=1e-3)
        assert result.deviance == pytest.approx(reference.deviance, rel=1e-4)
