"""The SDK, through real processes."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from formulaic import model_matrix

from ssglm import Federation, InputError
from support.reference import (
    FAMILIES,
    assert_matches,
    draw_compound_poisson,
    draw_response,
    fit_reference,
)

TERMS = "age + C(region) + log(income) + smoker"


@pytest.fixture(scope="module")
def customers():
    rng, rows = np.random.default_rng(0), 4000
    table = pd.DataFrame(
        {
            "policy": [f"P{k}" for k in range(rows)],
            "age": rng.integers(18, 90, rows),
            "exposure": rng.uniform(0.1, 1, rows),
            "smoker": rng.choice(["yes", "no"], rows),
            "region": rng.choice(["east", "north", "south", "west"], rows),
            "income": rng.lognormal(10, 0.5, rows),
            "balance": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
        }
    )
    linear = (
        0.01 * (table.age - 50) + 0.3 * (table.region == "north") - 0.4 * (table.smoker == "no")
    )
    for family in FAMILIES:
        table[family] = draw_response(rng, family, linear.to_numpy())
    table["cost"] = draw_compound_poisson(
        rng, np.exp(5 + linear.to_numpy()), 1.4, 30 / table.exposure
    )
    table["lapsed"] = np.where(table.bernoulli == 1, "Yes", "No")
    table["double_age"] = 2 * table.age + 1
    table["closed"] = (table.poisson == 0) & (table.index < 40)
    table["loss"] = -table.gaussian
    return table


BANK = ["policy", "region", "income", "balance", "double_age", "closed"]


@pytest.fixture(scope="module")
def federation(customers, tmp_path_factory):
    """The insurer lacks the last 300 rows and the bank the first 200 after row 40."""
    path = tmp_path_factory.mktemp("tables") / "insurer.csv"
    customers.drop(columns=BANK[1:])[:-300].to_csv(path, index=False)
    bank = customers[BANK].drop(index=range(40, 240)).sample(frac=1, random_state=0)
    with Federation.local({"bank": bank, "insurer": path}, id="policy") as federation:
        yield federation


@pytest.fixture(scope="module")
def joined(customers):
    return customers[:-300].drop(index=range(40, 240))


def fit_plaintext(table, response, terms, family, **options):
    x = model_matrix(terms, table)
    options = {k: v.to_numpy() if isinstance(v, pd.Series) else v for k, v in options.items()}
    return fit_reference(x, table[response], family, intercept=False, **options), list(x.columns)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_the_plaintext_join(federation, joined, family):
    fit = federation.fit(f"{family} ~ {TERMS}", family=family, offset="log(exposure)")
    reference, names = fit_plaintext(joined, family, TERMS, family, offset=np.log(joined.exposure))
    assert list(fit.coefficients) == names
    assert_matches(fit, reference)
    assert (fit.rows, fit.rows_matched, fit.df_residual) == (3500, 3500, 3493)
    reference.use_t = family not in ("bernoulli", "poisson")
    table = fit.table()
    np.testing.assert_allclose(table.p_value.clip(1e-6), reference.pvalues.clip(1e-6), rtol=0.02)
    np.testing.assert_allclose(
        (table.upper - table.lower), np.ptp(reference.conf_int(), axis=1), rtol=1e-3
    )
    if family in ("bernoulli", "poisson", "gaussian"):
        extra = family == "gaussian"  # R counts the variance as a parameter.
        assert fit.aic == pytest.approx(reference.aic + 2 * extra, abs=0.01)
        assert fit.bic == pytest.approx(reference.bic_llf + np.log(3500) * extra, abs=0.01)


def test_ss_lr_with_a_yes_no_response(federation, joined):
    fit = federation.fit(f"lapsed ~ {TERMS}", family="bernoulli", solver="sgd", irls_steps=0)
    reference, _ = fit_plaintext(joined, "bernoulli", TERMS, "bernoulli")
    table = fit.table()
    assert fit.converged
    assert np.max(np.abs(table.estimate - reference.params) / reference.bse) < 0.1
    np.testing.assert_allclose(table.odds_ratio, np.exp(table.estimate))


def test_missing_values_and_filters_at_both_parties(federation, joined):
    fit = federation.fit(
        "cost ~ age + balance", family="gamma", where="cost > 0 and income < 40000"
    )
    used = joined.query("cost > 0 and income < 40000").dropna(subset="balance")
    reference, _ = fit_plaintext(used, "cost", "age + balance", "gamma")
    assert_matches(fit, reference)
    assert fit.null_deviance == pytest.approx(reference.null_deviance, rel=1e-5)
    assert (fit.rows, fit.rows_left_out) == (len(used), 3500 - len(used))
    assert fit.tables["insurer"].filtered == (joined.cost == 0).sum()
    assert fit.tables["bank"].blank == joined.query("income < 40000").balance.isna().sum()


def test_a_reference_level_that_another_party_empties_is_dropped_as_in_r(customers):
    table = customers.assign(kept=customers.region != "east")
    parties = {
        "a": table[["policy", "poisson", "kept"]],
        "b": table[["policy", "region"]],
        "c": table[["policy", "age", "income"]],
    }
    with Federation.local(parties, id="policy") as federation:
        fit = federation.fit("poisson ~ region + age + income", family="poisson", where="kept")
    reference, names = fit_plaintext(
        table[table.kept], "poisson", "region + age + income", "poisson"
    )
    assert list(fit.coefficients) == names
    assert_matches(fit, reference)


@pytest.mark.parametrize(
    "terms",
    [
        "0 + age + region + smoker",
        "0 + smoker + region",
        "C(region, Treatment('west')) * log(income) + smoker:age + bs(age, df=4)",
    ],
)
def test_formula_variants_match_reference(federation, joined, terms):
    fit = federation.fit(f"cost / 1000 ~ {terms}", family="tweedie", power=1.4, weights="exposure")
    x = model_matrix(terms, joined)
    assert list(fit.coefficients) == list(x.columns)
    retained_terms = [name for name, value in fit.coefficients.items() if value is not None]
    assert len(retained_terms) == np.linalg.matrix_rank(x)
    reference = fit_reference(
        x[retained_terms],
        joined.cost / 1000,
        "tweedie",
        None,
        joined.exposure.to_numpy(),
        False,
        1.4,
    )
    assert_matches(fit, reference, x.columns.get_indexer(retained_terms))


def test_the_later_of_two_aliased_terms_is_null(federation, joined):
    for first, second in (("age", "double_age"), ("double_age", "age")):
        fit = federation.fit(f"poisson ~ {first} + {second} + smoker", family="poisson")
        printed = json.loads(json.dumps(fit.to_dict(), allow_nan=False))
        assert printed["coefficients"][second] is printed["std_errors"][second] is None
        assert_matches(
            fit, fit_plaintext(joined, "poisson", f"{first} + smoker", "poisson")[0], [0, 1, 3]
        )


def test_separation_names_the_term(federation):
    fit = federation.fit("poisson ~ age + closed", family="poisson")
    assert (fit.converged, fit.flagged) == (False, ["closed"])
    assert "separation" in fit.message
    assert "WARNING" in fit.summary()


def test_l2_and_a_known_scale(federation, joined):
    fit = federation.fit("gaussian ~ age + income", l2=500, scale=4)
    x = sm.add_constant(joined[["age", "income"]].to_numpy())
    inverse = np.linalg.inv(x.T @ x + np.diag([0, 500, 500]) * len(x))
    np.testing.assert_allclose(fit.table().estimate, inverse @ x.T @ joined.gaussian, rtol=1e-4)
    np.testing.assert_allclose(fit.table().std_error, np.sqrt(4 * np.diag(inverse)), rtol=1e-4)


def test_holdout_depends_on_the_seed_and_not_on_masks(federation):
    fits = [
        federation.fit("bernoulli ~ age + region", family="bernoulli", holdout=0.2, seed=k)
        for k in (1, 1, 2)
    ]
    first, repeated, other = (fit.holdout for fit in fits)
    assert (fits[0].rows, first.rows) == (2800, 700)
    assert first.deviance == pytest.approx(repeated.deviance, rel=1e-6)
    assert first.deviance != pytest.approx(other.deviance, rel=1e-4)
    assert 0.5 < first.auc < 0.65


def test_sweep_recovers_the_power(federation, joined):
    sweep = federation.sweep(f"cost ~ {TERMS}", weights="exposure")
    low, high = sweep.best_power_interval
    assert low < sweep.best_power == sweep.power < high
    assert sweep.best_power == pytest.approx(1.4, abs=0.03)
    assert_matches(
        sweep,
        fit_plaintext(joined, "cost", TERMS, "tweedie", weights=joined.exposure, power=sweep.power)[
            0
        ],
    )
    assert sweep.disclosures["the deviance at each power"] == ["insurer"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("poisson ~ age:income", {}, "mixes the columns of different parties"),
        ("poisson ~ incme", {}, "'income'"),
        ("poisson ~ I(eval('1 / 0'))", {}, "eval"),
        ("poisson ~ age", {"offset": "log(income)"}, "offset must come from insurer"),
        ("poisson ~ age", {"offset": "log(poisson)"}, r"insurer: .*log\(poisson\).* row"),
        (
            "loss ~ age",
            {"family": "poisson"},
            "insurer: the response 'loss' is negative in 3,500 rows",
        ),
        ("poisson ~ age", {"where": "income < 0"}, "bank: no row is left"),
        ("poisson ~ age", {"where": ["age > 50", "double_age < 90"]}, "no row is left once"),
        ("poisson ~ age", {"family": "logistic"}, "bernoulli"),
        ("poisson ~ age", {"weights": [1, 2]}, "must be text"),
    ],
)
def test_invalid_request_is_reported_and_the_next_job_runs(federation, formula, options, message):
    with pytest.raises(InputError, match=message):
        federation.fit(formula, **options)
    assert federation.fit("gaussian ~ income").converged


def test_five_parties_with_response_only_party_and_composite_id(customers):
    table = customers.assign(branch=customers.index % 7, number=customers.index // 7)
    party_columns = [["age"], ["region"], ["poisson"], ["income"], ["smoker"]]
    parties = {
        f"site {k}": table[["branch", "number", *names]]
        .drop(index=range(100 * k, 100 * k + 50))
        .sample(frac=1)
        for k, names in enumerate(party_columns)
    }
    with Federation.local(parties, id=["branch", "number"]) as federation:
        fit = federation.fit("poisson ~ .", family="poisson")
    common = table[(table.index >= 500) | (table.index % 100 >= 50)]
    assert fit.rows == 3750
    assert_matches(
        fit, fit_plaintext(common, "poisson", "age + region + income + smoker", "poisson")[0]
    )


def test_arrays_past_the_grpc_message_limit_stream():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(200_000, 10))).add_prefix("x").rename_axis("id")
    y = draw_response(rng, "poisson", 0.2 * table.x0.to_numpy())
    with Federation.local(
        {"a": table.iloc[:, :5].assign(y=y), "b": table.iloc[:, 5:]}, id="id"
    ) as federation:
        fit = federation.fit("y ~ .", family="poisson")
    assert_matches(fit, fit_reference(table, y, "poisson"))
    assert fit.bytes_sent > table.size * 8


def test_formula_column_names_are_case_insensitive(federation, joined):
    fit = federation.fit("Poisson ~ AGE + C(Region)", family="poisson", offset="log(Exposure)")
    reference, _ = fit_plaintext(
        joined, "poisson", "age + C(region)", "poisson", offset=np.log(joined.exposure)
    )
    assert_matches(fit, reference)
    assert list(fit.coefficients)[1:3] == ["AGE", "C(Region)[T.north]"]
