"""The deviance, and what follows from it, is within its error bound or is flagged."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.precision import GROUP_ROWS
from mpc.protocols.precise import PRECISE_BITS, compute_exp2
from mpc.ring import Z128
from ssglm import Federation
from support.cluster import Cluster, LaneCluster, fit_glm, from_uint128, to_uint128
from support.exact import fit_exactly
from support.reference import assert_matches, draw_response, fit_reference

CELLS = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]])
EVENTS = np.array([100, 130, 150, 160.0])


def simulate_columns(row_count=100):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(row_count, 2))
    return x, x @ [0.4, -0.3], rng


def assert_exact(x, y, family, solver="irls", **model):
    result = fit_glm([x[:, 0], x[:, 1:]], y, family, solver=solver, **model)
    expected = fit_exactly(x, y, family, result.coefficients, **model)
    assert_matches(result, expected)
    assert result.dispersion == pytest.approx(expected.scale, rel=1e-4)
    return result


def test_precise_exponential_matches_decimal_reference():
    rng = np.random.default_rng(0)
    exponents = [int(t * 2**PRECISE_BITS) for t in [*rng.uniform(-70, 14, 200), -1e5, 18, 1e5]]
    factor = np.r_[0, rng.uniform(0.5, 2, len(exponents) - 1)]
    elements = Cluster().compute_on_shares(
        lambda session, t: compute_exp2(
            session, t, np.ones(len(factor)) if session.holder else factor
        ),
        (Z128, to_uint128(exponents)),
    )
    values = from_uint128(elements)
    for value, t, c in zip(values[:-2], exponents, factor, strict=False):
        expected = Decimal(c) * 2 ** (Decimal(t) / 2**PRECISE_BITS + PRECISE_BITS)
        assert abs(value - expected) <= expected / 2**49 + 1
    assert all(2**16 <= value >> PRECISE_BITS < 2**20 for value in values[-2:])


@pytest.mark.parametrize(
    ("events", "trials"), [(EVENTS, 1e4), (EVENTS, 1e7), (EVENTS / 10, 1e9), (1e9 - EVENTS, 1e9)]
)
def test_binomial_with_many_trials(events, trials):
    y, weights = events / trials, np.full(4, trials)
    result = assert_exact(CELLS, y, "bernoulli", weights=weights)
    null = fit_exactly(CELLS[:, :0], y, "bernoulli", result.coefficients[:1], weights=weights)
    assert result.null_deviance == pytest.approx(null.deviance, rel=1e-6)
    rates = special.expit(result.coefficients[0] + CELLS @ result.coefficients[1:])
    expected = stats.binom.logpmf(events, int(trials), rates).sum()
    assert result.log_likelihood == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("solver", ["irls", "sgd"])
def test_rare_events_with_no_intercept(solver):
    x, weights = np.column_stack([CELLS, np.ones(4)]), np.full(4, 1e9)
    assert_exact(x, EVENTS / 1e9, "bernoulli", solver, weights=weights, intercept=False)


@pytest.mark.parametrize(("trials", "rate"), [(1e5, 1e-4), (1e7, 1e-2), (1e9, 0.5)])
def test_binomial_deviance_is_exact_for_a_mortality_table(trials, rate):
    x, linear, rng = simulate_columns(200)
    weights = np.rint(trials * rng.uniform(0.5, 1.5, 200))
    events = rng.binomial(weights.astype(int), special.expit(linear + special.logit(rate)))
    assert_exact(x, events / weights, "bernoulli", weights=weights)


@pytest.mark.parametrize("power", [1 + 1e-12, 1.00001, 1.004, 1.997, 1.99999999])
def test_tweedie_near_its_limits(power):
    x = np.column_stack([np.arange(5.0), [0, 1, 0, 1, 0]])
    assert_exact(x, np.array([1, 3, 2, 6, 5.0]), "tweedie", power=power)


@pytest.mark.parametrize("power", [1.00001, 1.99999999])
def test_tweedie_near_its_limits_with_zeros(power):
    x, linear, rng = simulate_columns()
    assert_exact(x, draw_response(rng, "tweedie", linear), "tweedie", power=power)


def test_unrepresentable_deviance_is_rejected():
    x, linear, rng = simulate_columns()
    with pytest.raises(InputError, match="too near 2 for the zeros"):
        fit_glm(
            [x[:, 0], x[:, 1]], draw_response(rng, "tweedie", linear), "tweedie", power=2 - 1e-14
        )


@pytest.mark.parametrize(("low", "high"), [(0, 20), (20, 20)])
def test_poisson_with_large_offsets(low, high):
    x, linear, rng = simulate_columns()
    offset = rng.uniform(low, high, 100)
    assert_exact(x, draw_response(rng, "poisson", linear + offset), "poisson", offset=offset)


@pytest.mark.parametrize(("family", "noise"), [("gamma", 1e-4), ("gaussian", 1e-5)])
def test_deviance_is_exact_with_small_residuals(family, noise):
    x, linear, rng = simulate_columns()
    y = linear + noise * rng.normal(size=100)
    assert_exact(x, np.exp(y) if family == "gamma" else y, family)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_precise_passes_with_a_filter_a_contributor_and_a_holdout(family):
    x, linear, rng = simulate_columns(150)
    keep, weights = rng.random(150) < 0.8, np.full(150, 1e9 if family == "bernoulli" else 1)
    y = draw_response(rng, "poisson", linear + (5 if family == "bernoulli" else 18)) / weights
    blocks = [x[:, 0], x[:, 1], x[:, :0]]
    result = fit_glm(blocks, y, family, weights=weights, keep={1: keep}, holdout=0.2)
    train, holdout = (rows[keep[rows]] for rows in np.split(result.order, [120]))
    start, model = result.coefficients, {"weights": weights[0]}
    assert_matches(result, fit_exactly(x[train], y[train], family, start, **model))
    null = fit_exactly(x[train, :0], y[train], family, start[:1], **model)
    assert result.null_deviance == pytest.approx(null.deviance, rel=1e-5)
    counts, means = y[holdout] * weights[0], np.exp(start[0] + x[holdout] @ start[1:]) * weights[0]
    assert result.holdout.deviance == pytest.approx(
        2 * special.kl_div(counts, means).sum(), rel=1e-4
    )
    assert sum(band.expected for band in result.holdout.bands) == pytest.approx(
        means.sum(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("x", "y"), [(CELLS[:3], [3e9, 5e9, 4e9]), (CELLS, [200, 400, 600, 1200])], ids=["df 0", "df 1"]
)
def test_an_exact_fit_converges_with_no_deviance(x, y):
    result = fit_glm([x[:, 0], x[:, 1]], y, "poisson")
    assert result.converged
    assert 0 <= result.deviance < 1e-8


def test_a_deviance_beyond_the_precision_is_flagged():
    x, linear, rng = simulate_columns()
    result = fit_glm([x[:, 0], x[:, 1]], draw_response(rng, "poisson", linear + 30), "poisson")
    assert result.diagnosis.imprecise_deviance
    assert not result.diagnosis.imprecise_null_deviance


def test_design_rounding_is_flagged_without_a_precise_copy(monkeypatch):
    monkeypatch.setattr("mpc.models.column_split.data.precise_columns._MAX_ENTRIES", 0)
    x, linear, rng = simulate_columns()
    assert_exact(x, draw_response(rng, "poisson", linear + 9), "poisson")
    result = fit_glm([x[:, 0], x[:, 1]], draw_response(rng, "poisson", linear + 20), "poisson")
    assert result.diagnosis.imprecise_deviance


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_uneven_weights_are_not_disclosed_if_the_fit_converges(family):
    x, linear, rng = simulate_columns()
    result = assert_exact(
        x, draw_response(rng, family, linear), family, weights=np.r_[1e6, np.ones(99)]
    )
    assert not result.diagnosis.uneven_weights


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_precise_passes_in_several_lanes(family, monkeypatch):
    monkeypatch.setattr("mpc.lanes.CHUNK_ROWS", GROUP_ROWS)
    x, linear, rng = simulate_columns(GROUP_ROWS + 100)
    weights = np.full(len(x), 1e7 if family == "bernoulli" else 1)
    y = draw_response(rng, "poisson", linear + (3 if family == "bernoulli" else 18)) / weights
    result = LaneCluster(3).fit([x[:, :0], x[:, 0], x[:, 1]], y, family, weights=weights)
    assert_matches(
        result, fit_reference(x, y, family, weights=weights, start=result.coefficients, steps=3)
    )


def test_a_precise_pass_opens_only_decisions():
    cluster = Cluster(record=True)
    cluster.fit([CELLS[:, 0], CELLS[:, 1]], EVENTS / 1e9, "bernoulli", weights=np.full(4, 1e9))
    opened = {
        disclosure
        for disclosure, recipients in cluster.sessions["b"].ledger.entries.items()
        if "b" in recipients
    }
    assert opened == {Disclosure.SIZES, Disclosure.ALIASED, Disclosure.DECISIONS}


def fit_in_processes(x, formula, family, columns, **options):
    ids = np.arange(len(x))
    tables = {
        "a": pd.DataFrame({"id": ids, "x": x[:, 0], **columns}),
        "b": pd.DataFrame({"id": ids, "z": x[:, 1]}),
    }
    with Federation.local(tables, id="id") as federation:
        return federation.fit(formula, family=family, **options)


def test_many_trials_in_processes():
    columns = {"events": EVENTS, "n": 1e9}
    result = fit_in_processes(CELLS, "events / n ~ x + z", "bernoulli", columns, weights="n")
    assert result.converged
    assert result.deviance == pytest.approx(1.2812, abs=1e-4)


def test_the_message_names_a_dominant_weight():
    x, linear, rng = simulate_columns(300)
    columns = {"y": draw_response(rng, "gaussian", linear), "size": np.r_[1e9, np.ones(299)]}
    result = fit_in_processes(x, "y ~ x + z", "gaussian", columns, weights="size")
    assert not result.converged
    assert "the weights size are too uneven" in result.message
    assert "separation" not in result.message
