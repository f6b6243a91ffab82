"""A zoned timestamp is an instant in a term, and its local time beside a date with no zone."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from ssglm import Federation, InputError

RNG = np.random.default_rng(0)
HOURS = pd.to_timedelta(RNG.integers(0, 60, 90), "h")
TABLE = pd.DataFrame({"id": range(90), "y": RNG.normal(size=90)})
TABLE["start"] = (pd.Timestamp("2024-03-09", tz="UTC") + HOURS).tz_convert("America/New_York")
TABLE["days"] = (TABLE.start - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)


@pytest.mark.parametrize(("suffix", "split"), [("csv", "rows"), ("parquet", "columns")])
def test_term_is_the_instant_and_comparison_is_local(tmp_path, suffix, split):
    if split == "rows":
        tables = {name: TABLE[index::3] for index, name in enumerate("abc")}
    else:
        tables = {"a": TABLE[["id", "start"]], "b": TABLE[["id", "y"]]}
    paths = {name: tmp_path / f"{name}.{suffix}" for name in tables}
    for name, table in tables.items():
        getattr(table, f"to_{suffix}")(paths[name], index=False)
    formula, where = "y ~ start + I(start >= '2024-03-11')", "start >= '2024-03-09'"
    with Federation.local(paths, id="id") as federation:
        fit = federation.fit(formula, where=where, split=split, save=tmp_path / "model")
        scores = federation.predict(tmp_path / "model", to="a").scores
    frame = TABLE.assign(late=TABLE.start >= "2024-03-11")
    reference = smf.ols("y ~ days + I(1 * late)", frame[frame.start >= "2024-03-09"]).fit()
    assert fit.rows == reference.nobs < len(frame)
    assert np.max(np.abs([*fit.coefficients.values()] - reference.params) / reference.bse) < 0.01
    expected = reference.predict(frame)[scores.id.astype(int)]
    np.testing.assert_allclose(scores.prediction, expected, atol=1e-3)


def test_sites_never_merge_codes_that_one_site_distinguishes(tmp_path):
    codes = {"a": ["0117", "117"], "b": ["117", "5"], "c": ["5", "117"]}
    paths = {name: tmp_path / f"{name}.csv" for name in codes}
    for name, path in paths.items():
        TABLE[["y"]].assign(code=codes[name] * 45).to_csv(path, index=False)
    with Federation.local(paths) as federation, pytest.raises(InputError, match="leading zeros"):
        federation.fit("y ~ C(code)", split="rows")
    with Federation.local(paths, types={name: {"code": "text"} for name in paths}) as federation:
        fit = federation.fit("y ~ C(code)", split="rows")
    assert list(fit.coefficients) == ["Intercept", "C(code)[T.117]", "C(code)[T.5]"]
