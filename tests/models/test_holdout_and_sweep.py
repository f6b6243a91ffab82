"""Hold-out metrics and the power sweep, against plaintext computations."""

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.metrics import roc_auc_score

from mpc.models.inference.power_profile import compute_power_interval
from ssglm import Federation
from support.cluster import fit_glm
from support.reference import (
    FAMILIES,
    draw_compound_poisson,
    draw_response,
    fit_reference,
    get_statsmodels_family,
    simulate_data,
)
from support.service import simulate_table, split_table

GRID = tuple(np.arange(11, 20) / 10)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("filtered", [False, True])
def test_holdout_metrics_match_plaintext(family, filtered):
    x, y, rng = simulate_data(family, 10_000)
    offset, w = rng.normal(0, 0.3, 10_000), rng.integers(1, 4, 10_000) * 1.0
    keep = {0: rng.random(10_000) < 0.9, 1: rng.random(10_000) < 0.8} if filtered else {}
    result = fit_glm(
        [x[:, :2], x[:, 2:]], y, family, offset=offset, weights=w, keep=keep, holdout=0.25
    )
    used = keep[0] & keep[1] if filtered else np.ones(10_000, bool)
    train, test = (rows[used[rows]] for rows in np.split(result.order, [7500]))
    model, null = (
        fit_reference(x[train, :k], y[train], family, offset[train], w[train]) for k in (4, 0)
    )
    assert np.max(np.abs(result.coefficients - model.params) / model.bse) < 0.001

    x, y, offset, w, holdout = x[test], y[test], offset[test], w[test], result.holdout
    linear = model.params[0] + x @ model.params[1:]
    reference_family = get_statsmodels_family(family)
    mean = reference_family.fitted(linear + offset)
    deviance, null_deviance = (
        reference_family.deviance(y, mu, w)
        for mu in (mean, reference_family.fitted(null.params[0] + offset))
    )
    assert holdout.rows == len(test) == sum(band.rows for band in holdout.bands)
    assert holdout.deviance == pytest.approx(deviance, rel=1e-4)
    assert holdout.deviance_explained == pytest.approx(1 - deviance / null_deviance, abs=1e-4)
    assert holdout.rmse == pytest.approx(np.sqrt(np.average((y - mean) ** 2, weights=w)), rel=1e-4)

    log_link = family not in ("bernoulli", "gaussian")
    exposure = w * np.exp(offset) if log_link else w
    order = np.argsort(linear if log_link else mean)
    bands = np.split(order, np.cumsum([band.rows for band in holdout.bands])[:-1])
    assert len(bands) == 10
    totals = [[v[rows].sum() for v in (exposure, w * y, w * mean)] for rows in bands]
    actual = [[band.exposure, band.actual, band.expected] for band in holdout.bands]
    # A row within rounding error of a band boundary may fall in the adjacent band.
    assert np.mean(np.isclose(actual, totals, rtol=1e-4)) >= 0.6
    np.testing.assert_allclose(np.sum(actual, axis=0), np.sum(totals, axis=0), rtol=1e-5)
    if family == "bernoulli":
        assert holdout.auc == pytest.approx(roc_auc_score(y, mean, sample_weight=w), abs=1e-3)
    elif log_link:
        lorenz = [np.r_[0, np.cumsum(v[order])] / v.sum() for v in (w * y, exposure)]
        assert holdout.gini == pytest.approx(1 - 2 * np.trapezoid(*lorenz), abs=2e-3)


def test_equal_predictions_share_a_band_and_no_band_is_small():
    rng = np.random.default_rng(0)
    x = np.eye(3)[rng.choice(3, 400, p=[0.6, 0.36, 0.04])][:, 1:]
    y = draw_response(rng, "bernoulli", x @ [1.5, 3] - 1)
    y[np.flatnonzero(x[:, 1])[:4]] = 0
    result = fit_glm([x[:, :1], x[:, 1:]], y, "bernoulli", holdout=0.25)
    test = result.order[300:]
    assert 0 < x[test, 1].sum() < 10
    assert [band.rows for band in result.holdout.bands] == [100 - x[test].sum(), x[test].sum()]
    score = x[test] @ result.coefficients[1:]
    assert result.holdout.auc == pytest.approx(roc_auc_score(y[test], score), abs=1e-6)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
@pytest.mark.parametrize(
    "training_events",
    [[40, 40, 40], [20, 50, 80], [10, 50, 50.02, 90], [5, 30, 30.01, 30.02, 60, 60, 95]],
    ids=["constant", "symmetric", "two close", "three close and two equal"],
)
def test_few_distinct_scores_give_tie_aware_metrics(family, training_events):
    """Each level has 100 training rows, whose weights give it exactly that rate of events."""
    rates, rng = np.array(training_events) / 100, np.random.default_rng(1)
    row_count = 100 * len(rates)
    level = np.arange(2 * row_count) // 2 % len(rates)
    y = np.r_[np.arange(row_count) % 2, rng.random(row_count) < 0.5]
    weights = np.where(y, rates[level], 1 - rates[level])
    weights[row_count:] = 1
    unshuffle = np.argsort(np.random.default_rng(0).permutation(2 * row_count))
    x = np.eye(len(rates))[level][unshuffle, 1:]
    options = {"weights": weights[unshuffle], "holdout": 0.5}
    holdout = fit_glm([x[:, :1], x[:, 1:]], y[unshuffle], family, **options).holdout
    y, score = y[row_count:], rates[level[row_count:]]
    auc = roc_auc_score(y, score)
    if family == "bernoulli":
        assert holdout.auc == pytest.approx(auc, abs=1e-5)
    assert holdout.gini == pytest.approx(
        (2 * auc - 1) * (1 if holdout.auc else 1 - y.mean()), abs=1e-5
    )
    expected_bands = [((score == v).sum(), y[score == v].sum()) for v in np.unique(score)]
    assert [(band.rows, round(band.actual)) for band in holdout.bands] == expected_bands


def test_constant_score_has_auc_one_half_through_real_processes():
    frame = simulate_table().assign(event=lambda table: table.y > 2)
    with Federation.local(split_table(frame, a="event", b="x1"), id="id") as federation:
        for where in ([], ["x1 > 4"]):
            holdout = federation.fit(
                "event ~ 1", family="bernoulli", holdout=0.5, where=where
            ).holdout
            assert (holdout.auc, holdout.gini, len(holdout.bands)) == (0.5, 0, 1)


def test_extreme_holdout_prediction_gives_no_metrics():
    x, y, _ = simulate_data("poisson", 1000, 2)
    outlier_index = np.random.default_rng(0).permutation(1000)[-1]
    x[outlier_index] += 300 * x.std(axis=0) * np.sign(fit_reference(x, y, "poisson").params[1:])
    result = fit_glm([x[:, :1], x[:, 1:]], y, "poisson", holdout=0.2)
    assert result.converged
    assert (result.holdout.rows, result.holdout.rmse) == (200, None)


def compute_profile_likelihood(x, y, w, power):
    """Return the Poisson-gamma mixture's log-likelihood at `power`, maximised over dispersion."""
    mean = fit_reference(x, y, "tweedie", weights=w, power=power).mu
    shape = (2 - power) / (power - 1)
    counts, is_positive = np.arange(1, 80)[:, None], y > 0

    def compute_loss(log_dispersion):
        dispersion = np.exp(log_dispersion) / w
        claim_rate = mean ** (2 - power) / (dispersion * (2 - power))
        size = (dispersion * (power - 1) * mean ** (power - 1))[is_positive]
        terms = stats.poisson.logpmf(counts, claim_rate[is_positive]) + stats.gamma.logpdf(
            y[is_positive], counts * shape, scale=size
        )
        return claim_rate[~is_positive].sum() - special.logsumexp(terms, axis=0).sum()

    centre = np.log(np.mean(w * mean ** (2 - power)))
    return -optimize.minimize_scalar(
        compute_loss, bounds=(centre - 2, centre + 4), method="bounded"
    ).fun


def simulate_claims(rows, power=1.6):
    rng = np.random.default_rng(1)
    x, exposure = rng.normal(size=(rows, 2)), rng.uniform(0.1, 1, rows)
    return (
        x,
        draw_compound_poisson(rng, np.exp(5 + x @ [0.4, -0.3]), power, 12 / exposure),
        exposure,
    )


@pytest.mark.parametrize("filtered", [False, True])
def test_sweep_scores_are_the_profile_likelihood(filtered):
    x, y, w = simulate_claims(1200)
    keep = x[:, 1] > (0 if filtered else -np.inf)
    result = fit_glm([x[:, 0], x[:, 1]], y, "tweedie", weights=w, powers=GRID, keep={1: keep})
    outcome, used_data = result.outcomes["a"], (x[keep], y[keep], w[keep])
    for power in (1.4, 1.6, 1.8):
        assert outcome.scores[power] == pytest.approx(
            compute_profile_likelihood(*used_data, power), abs=0.1
        )
    best = compute_profile_likelihood(*used_data, outcome.power)
    assert outcome.scores[outcome.power] == pytest.approx(best, abs=0.1)
    assert result.iterations > len(outcome.scores)
    assert best >= max(
        compute_profile_likelihood(*used_data, outcome.power + step) for step in (-0.004, 0.004)
    )
    for end in compute_power_interval(outcome.scores):
        assert best - compute_profile_likelihood(*used_data, end) == pytest.approx(1.92, abs=0.1)
    reference = fit_reference(
        used_data[0], used_data[1], "tweedie", weights=used_data[2], power=outcome.power
    )
    assert result.converged
    assert np.max(np.abs(result.coefficients - reference.params) / reference.bse) < 0.001
    np.testing.assert_allclose(result.std_errors, reference.bse, rtol=1e-3)


@pytest.mark.parametrize(("power", "factor"), [(1.6, 1), (1.6, 10), (1.25, 1), (1.85, 1)])
def test_sweep_recovers_the_power_for_any_weight_scale(power, factor):
    x, y, w = simulate_claims(10_000, power)
    outcome = fit_glm([x[:, 0], x[:, 1]], y, "tweedie", weights=w * factor, powers=GRID).outcomes[
        "a"
    ]
    assert outcome.power == pytest.approx(power, abs=0.03)
    assert np.isfinite(list(outcome.scores.values())).all()
