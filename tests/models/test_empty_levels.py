"""Levels that have no training row, against fits to the joined and filtered table."""

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from sklearn.linear_model import PoissonRegressor, Ridge, TweedieRegressor

from parties.tables import read_table
from ssglm import Federation
from support.reference import fit_reference
from support.service import split_table

ROW_COUNT = 500
L2 = 0.25


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(5)
    x, z = rng.normal(size=(2, ROW_COUNT))
    level = rng.integers(0, 4, ROW_COUNT)
    y = rng.poisson(np.exp(0.3 * level + 0.2 * x - 0.2 * z))
    frame = pd.DataFrame({"id": range(ROW_COUNT), "x": x, "z": z, "y": y, "level": level})
    return frame.assign(
        g=np.array(list("abcd"))[level],
        amount=y * rng.gamma(3, 1 / 3, ROW_COUNT),
        weight=(level > 0) * 1.0,
        blank=frame.x.where(level > 0),
        h=np.where(z > 0, "v", "u"),
        dummy=(z > 0) * 1,
        cell=level * 2 + (z > 0),
        positive=(z > 0) * 1,
    )


@pytest.fixture(scope="module")
def federation(table):
    tables = split_table(table, a="x y level amount weight blank cell positive", b="g z h dummy")
    with Federation.local(tables, id="id") as federation:
        yield federation


def assert_coefficients(fit, design, estimator, y, tolerance=1e-4):
    estimator.fit(design.iloc[:, 1:], y)
    expected = dict(zip(design, [estimator.intercept_, *estimator.coef_], strict=True))
    assert fit.coefficients == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("terms", "removed_level", "options"),
    [
        ("g + x", 0, {"where": "level != 0"}),
        ("g * z", 2, {"where": "level != 2"}),
        ("g:z + z", 0, {"weights": "weight"}),
        ("g + blank", 0, {}),
        ("g + x", 0, {"where": "level != 0", "solver": "sgd", "std_errors": False, "l2": 0}),
    ],
)
def test_a_removed_level_is_dropped(federation, table, terms, removed_level, options):
    options = {"l2": L2} | options
    fit = federation.fit(f"y ~ {terms}", family="poisson", **options)
    rows = table[table.level != removed_level]
    estimator = PoissonRegressor(alpha=options["l2"], solver="newton-cholesky", tol=1e-10)
    tolerance = 5e-3 if "solver" in options else 1e-4
    assert_coefficients(fit, model_matrix(terms, rows), estimator, rows.y, tolerance)


@pytest.mark.parametrize(
    ("terms", "where", "aliased"),
    [
        ("g * h", "cell != 5", ["g[T.c]:h[T.v]"]),
        ("g * h", "cell != 1", ["g[T.d]:h[T.v]"]),  # A cell of the reference level has no column.
        ("g * dummy", "cell != 5", ["g[T.c]:dummy"]),
        ("g + dummy", "positive == 1", ["dummy"]),
        ("g * h", "x > -1", []),
    ],
)
def test_a_filter_aliases_columns_without_a_hessian(federation, table, terms, where, aliased):
    options = {"where": where, "solver": "sgd", "std_errors": False}
    fit = federation.fit(f"y ~ {terms}", family="poisson", **options)
    rows = table.query(where)
    design = model_matrix(terms, rows).drop(columns=aliased)
    expected = fit_reference(design.iloc[:, 1:], rows.y, "poisson")
    assert fit.converged
    assert [name for name, value in fit.coefficients.items() if value is None] == aliased
    actual = np.array([fit.coefficients[name] for name in design])
    assert np.all(np.abs(actual - expected.params) < 0.32 * expected.bse)


def test_sweep_and_expectile_drop_a_removed_level(federation, table):
    rows, options = table[table.level != 0], {"where": "level != 0", "l2": L2}
    design = model_matrix("g + x", rows)
    sweep = federation.sweep("amount ~ g + x", powers=[1.2, 1.4, 1.6], **options)
    estimator = TweedieRegressor(power=sweep.best_power, alpha=L2, link="log", tol=1e-9)
    assert_coefficients(sweep, design, estimator, rows.amount)
    expectile = federation.expectile("y ~ g + x", tau=0.5, split="columns", **options)
    assert_coefficients(expectile, design, Ridge(alpha=L2 * len(rows)), rows.y)


@pytest.mark.parametrize("where", [[], ["x > -1"]])
def test_a_reference_level_that_is_only_in_the_holdout_is_dropped(table, tmp_path, where):
    split_table(table, a="x")["a"].to_csv(tmp_path / "ids.csv", index=False)
    ids = read_table(tmp_path / "ids.csv", ["id"]).get_ids(np.arange(ROW_COUNT)).id.astype(int)
    frame = table.iloc[np.random.default_rng(0).permutation(ids)].reset_index(drop=True)
    frame.loc[490:, "g"] = "A"  # The last rows of the default seed's order are held out.
    with Federation.local(split_table(frame, a="x y", b="g z"), id="id") as federation:
        fit = federation.fit("y ~ g + z + x", family="poisson", holdout=0.2, where=where)
    frame = frame[frame.x > -1] if where else frame
    design = model_matrix("g + z + x", frame.replace({"g": {"A": "a"}}))
    reference = fit_reference(design.loc[:399].iloc[:, 1:], frame.y.loc[:399], "poisson")
    assert fit.coefficients == pytest.approx(
        dict(zip(design, reference.params, strict=True)), abs=1e-4
    )
    errors = frame.y.loc[400:] - reference.predict(design.loc[400:].to_numpy())
    assert fit.holdout.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
