"""Row-split jobs through real processes in local mode: the SDK, the command and saved models."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from formulaic import model_matrix

from ssglm import Federation, InputError
from ssglm.cli import main
from support.reference import assert_matches, get_statsmodels_family
from support.sites import fit_reference_expectile, simulate_growth

TERMS = "age + I(age ** 2) + height + region"
FORMULA = f"weight ~ {TERMS}"


@pytest.fixture(scope="module")
def table():
    (x, weight), rng = simulate_growth(2400), np.random.default_rng(0)
    region = np.concatenate(
        [rng.choice(list(site_levels), 800) for site_levels in ("abc", "ab", "ca")]
    )
    days = rng.uniform(0.2, 1, 2400)
    table = pd.DataFrame({"age": x[:, 0], "height": x[:, 2], "weight": weight, "region": region})
    table = table.assign(days=days, visits=rng.poisson(days * np.exp(1 - table.age / 20)))
    table.loc[::50, "height"] = np.nan
    return table


@pytest.fixture(scope="module")
def files(table, tmp_path_factory):
    """Write age ranges in three formats. One site lacks a level; one reverses its columns."""
    directory = tmp_path_factory.mktemp("sites")
    files = {
        "north": directory / "n.csv",
        "south": directory / "s.parquet",
        "west": directory / "w.csv",
    }
    table[:800].to_csv(files["north"], index=False)
    table[800:1600].assign(extra=1).rename(columns=str.upper).to_parquet(files["south"])
    table[1600:].iloc[:, ::-1].to_csv(files["west"], index=False, sep=";", decimal=",")
    with files["north"].open("a") as file:
        file.write(",,,,,\n")
    return files


@pytest.fixture(scope="module")
def federation(files):
    with Federation.local(files, progress=False) as federation:
        yield federation


def assert_expectile(coefficients, errors, table, tau):
    y, x = model_matrix(FORMULA, table)
    beta, expected = fit_reference_expectile(x.to_numpy(float)[:, 1:], y.to_numpy()[:, 0], tau)
    assert list(coefficients) == list(x.columns)
    assert np.abs((list(coefficients.values()) - beta) / expected).max() < 0.01
    np.testing.assert_allclose(list(errors.values()), expected, rtol=0.005)


def predict_plaintext(fit, table):
    x = model_matrix(TERMS, table.fillna(0)).to_numpy(float)
    return np.where(table.height.isna(), np.nan, x @ list(fit.coefficients.values()))


def test_several_expectiles_are_fitted_reported_saved_and_scored(federation, table, tmp_path):
    fits = federation.expectile(FORMULA, tau=[0.9, 0.05], trace=True, save=tmp_path / "model")
    assert (fits.converged, fits.taus, fits.rows) == (True, [0.05, 0.9], 2352)
    assert fits.iterations <= 16
    for fit in fits.fits:
        assert_expectile(fit.coefficients, fit.std_errors, table, fit.tau)
        assert len(fit.trace) == fit.iterations
        # The optimum and its check. No other iterate is exact, and none is saved.
        assert fit.trace[-1] == fit.trace[-2] == pytest.approx(fit.coefficients, rel=1e-11)
        assert fit.trace[-3] != fit.trace[-2]
    saved = (tmp_path / "model" / "south.ssglm.json").read_text("utf-8")
    for fit in fits.fits:
        assert [repr(beta["age"]) in saved for beta in fit.trace].count(True) == 2
    assert fits.table().loc[0.9, "estimate"].to_dict() == fits[0.9].coefficients
    printed = json.loads(json.dumps(fits.to_dict(), allow_nan=False))
    assert printed["fits"][0]["tables"] == {"the sites": {"rows": 2400, "blank": 48, "filtered": 0}}
    assert "tau = 0.05" in fits.summary()
    assert "intermediate coefficients, with noise: to north, south, west" in fits.summary()
    fits.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("<polygon") == 6

    scores = federation.predict(tmp_path / "model", to="south").scores
    assert list(scores) == ["row", "prediction_0.05", "prediction_0.9"]
    np.testing.assert_allclose(
        scores["prediction_0.9"], predict_plaintext(fits[0.9], table)[800:1600]
    )


def test_glm_matches_the_pooled_fit(federation, table, tmp_path):
    formula, options = "visits ~ scale(age) + region", {"family": "poisson", "split": "rows"}
    fit = federation.fit(
        formula, offset="log(days)", where="days > 0.3", covariance=True, save=tmp_path, **options
    )
    used = table[table.days > 0.3]
    used = used.assign(z=(used.age - used.age.mean()) / used.age.std())
    reference = smf.glm(
        "visits ~ z + region",
        used,
        family=get_statsmodels_family("poisson"),
        offset=np.log(used.days),
    ).fit()
    order = [0, 2, 3, 1]
    assert_matches(fit, reference, order)
    assert (fit.aic, fit.null_deviance) == pytest.approx((reference.aic, reference.null_deviance))
    covariance = pd.DataFrame(fit.covariance).to_numpy()[np.ix_(order, order)]
    np.testing.assert_allclose(covariance, reference.cov_params(), rtol=1e-3)
    assert "Sites:    north, south, west" in fit.summary()
    scores = federation.predict(tmp_path, to="north").scores.prediction
    np.testing.assert_allclose(scores[table.days[:800] > 0.3], reference.mu[used.index < 800], 1e-4)


def test_diverging_method_reports_a_warning(federation):
    fit = federation.expectile(FORMULA, tau=0.9, method="paverage")
    assert not fit.converged
    assert "paverage diverged" in fit.message
    assert "WARNING" in fit.summary()
    assert 'role="alert"' in fit._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": 1}, "tau must be a number from 0.001 to 0.999"),
        ({"tau": "0.5"}, "tau must be a number"),
        ({"tau": []}, "at least one value"),
        ({"tau": np.linspace(0.1, 0.9, 26)}, "at most 25 values"),
        ({"method": "admm"}, "method must be one of"),
        ({"method": "psingle", "max_rounds": 0}, "max_rounds must be"),
        ({"method": "psingle", "l2": 1}, "without l2"),
        ({"split": "people"}, "split must be columns or rows"),
        ({"split": "columns", "method": "oneshot"}, "require split 'rows'"),
        ({"split": "columns"}, "north has no ID column"),
        ({"where": "extra > 0"}, "north has no column 'extra', and every site needs it"),
        ({"where": "age < 12"}, "3 sites with rows to fit or more, not 2"),
    ],
)
def test_bad_options_are_refused(federation, options, message):
    with pytest.raises(InputError, match=message):
        federation.expectile(FORMULA, **options)


def test_a_row_split_fit_has_no_holdout(federation):
    with pytest.raises(InputError, match="no sgd solver, holdout or sweep"):
        federation.fit(FORMULA, split="rows", holdout=0.2)


def test_new_site_scores_without_other_sites(federation, files, table, tmp_path):
    fit, out = federation.expectile(FORMULA, tau=0.9, save=tmp_path), tmp_path / "scores.csv"
    site = "--party", f"east={files['west']}", "--to", "east"
    assert main(["predict", str(tmp_path), *site, "--out", str(out)]) == 0
    np.testing.assert_allclose(pd.read_csv(out).prediction, predict_plaintext(fit, table)[1600:])


def test_column_split_expectiles_are_saved_and_scored(table, tmp_path):
    table = table.rename_axis("id")
    parties = {"clinic": table[["weight", "age"]], "school": table[["height", "region"]]}
    with Federation.local(parties, id="id", progress=False) as federation:
        fits = federation.expectile(FORMULA, tau=[0.2, 0.9], split="columns", save=tmp_path)
        scores = federation.predict(tmp_path, to="school").scores
        with pytest.raises(InputError, match="needs 3 sites or more, not 2: with two, a total"):
            federation.expectile(FORMULA)
    for fit in fits.fits:
        assert_expectile(fit.coefficients, fit.std_errors, table, fit.tau)
        np.testing.assert_allclose(scores[f"prediction_{fit.tau}"], predict_plaintext(fit, table))
