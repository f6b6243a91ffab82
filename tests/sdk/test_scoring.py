"""Saved models and predictions, through real processes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix

from ssglm import Federation, InputError
from support.paths import FIXTURES
from support.reference import draw_response

TERMS = "bs(age, df=4) + C(region) + scale(log(income)) + tenure"
MODELS = {"poisson": "count", "bernoulli": "lapsed", "gaussian": "I(count * 1e-20)"}


def simulate_customers(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": [f"{k:05}" for k in range(rows)],
            "age": rng.uniform(20 + seed, 80 - seed, rows),
            "exposure": rng.uniform(0.1, 1, rows),
            "region": rng.choice(["east", "north", "south"], rows),
            "income": rng.lognormal(10, 0.5, rows),
            "tenure": rng.integers(0, 30, rows),
        }
    )
    linear = (table.age.to_numpy() - 50) / 40
    return table.assign(
        count=draw_response(rng, "poisson", linear), lapsed=draw_response(rng, "bernoulli", linear)
    )


def create_party_tables(table):
    insurer = table.drop(columns=["region", "income", "tenure"])
    return {
        "insurer": insurer,
        "bank": table[["id", "region", "income"]][::-1],
        "broker": table[["id", "tenure"]],
    }


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    with Federation.local(create_party_tables(simulate_customers(2000, 0)), id="id") as federation:
        fits = {
            family: federation.fit(
                f"{response} ~ {TERMS}",
                family=family,
                offset=None if family == "gaussian" else "log(exposure)",
                save=directory / family,
            )
            for family, response in MODELS.items()
        }
    return directory, fits


@pytest.fixture(scope="module")
def new_table():
    table = simulate_customers(300, 1).drop(columns=["count", "lapsed"])
    table.loc[:2, "id"] = ["=1+1", "NA", "-5"]
    table.loc[7, "income"] = np.nan
    return table


@pytest.fixture(scope="module")
def new_federation(new_table):
    parties = create_party_tables(new_table)
    parties["broker"] = parties["broker"][:-10]
    with Federation.local(parties, id="id") as federation:
        yield federation


@pytest.mark.parametrize(
    ("family", "to"), [("poisson", "insurer"), ("bernoulli", "bank"), ("gaussian", "broker")]
)
def test_scores_match_plaintext_after_a_restart(
    saved_models, new_federation, new_table, family, to
):
    directory, fits = saved_models
    result = new_federation.predict(directory / family, to=to)
    rows = new_table[:-10].dropna()
    x = model_matrix(TERMS, simulate_customers(2000, 0)).model_spec.get_model_matrix(rows)
    linear = x.to_numpy(float) @ list(fits[family].coefficients.values())
    odds = np.exp(linear) * rows.exposure
    expected = {"poisson": odds, "bernoulli": odds / (1 + odds), "gaussian": linear}[family]
    scores = result.scores.set_index("id").prediction
    np.testing.assert_allclose(scores[rows.id], expected, rtol=1e-8)
    assert list(scores.index) == list(new_table.id[:-10])[:: -1 if to == "bank" else 1]
    assert (result.rows, result.rows_blank, np.isnan(scores[new_table.id[7]])) == (290, 1, True)
    assert result.disclosures["predictions"] == [to]


def test_shard_contains_only_local_coefficients(saved_models):
    directory, fits = saved_models
    shard = json.loads((directory / "poisson" / "broker.ssglm.json").read_text())
    assert (shard["format"], shard["stop"], shard["flagged"]) == (4, "", [])  # A contributor.
    assert shard["coefficients"] == {
        "tenure": pytest.approx(fits["poisson"].coefficients["tenure"])
    }
    assert shard["intercept"] == 0
    assert len(list((directory / "poisson").iterdir())) == 3


def test_scores_in_a_csv_file_stay_text(saved_models, new_federation, tmp_path):
    result = new_federation.predict(
        saved_models[0] / "poisson", to="insurer", out=tmp_path / "scores.csv"
    )
    written = pd.read_csv(tmp_path / "scores.csv", dtype=str, keep_default_na=False)
    assert list(written.id[:4]) == ["'=1+1", "NA", "-5", "00003"]
    assert (written.prediction[7], float(written.prediction[0])) == (
        "",
        result.scores.prediction[0],
    )


@pytest.mark.parametrize(
    ("corrupt_shard", "message"),
    [
        (lambda path, other: shutil.copy(other, path), "insurer and bank come from different fits"),
        (lambda path, other: path.unlink(), "no part for bank"),
        (lambda path, other: path.write_text(path.read_text()[:200]), "bank: .* damaged"),
        (lambda path, other: path.write_text("[]"), "bank: .* damaged"),
        (
            lambda path, other: path.write_text(
                path.read_text().replace('"format": 4', '"format": 9')
            ),
            "format 9",
        ),
        (
            lambda path, other: shutil.copy(path.with_name("broker.ssglm.json"), path),
            "belongs to broker",
        ),
    ],
)
def test_corrupt_models_are_rejected_by_name(
    saved_models, new_federation, tmp_path, corrupt_shard, message
):
    directory = shutil.copytree(saved_models[0] / "poisson", tmp_path / "model")
    corrupt_shard(directory / "bank.ssglm.json", saved_models[0] / "bernoulli" / "bank.ssglm.json")
    with pytest.raises(InputError, match=message):
        new_federation.predict(directory, to="insurer")


def test_an_unseen_category_is_refused_by_name_and_nothing_is_written(
    saved_models, new_table, tmp_path
):
    parties = create_party_tables(
        new_table.assign(region=new_table.region.replace("south", "atlantis"))
    )
    out = tmp_path / "scores.csv"
    out.write_text("earlier scores")
    with (
        Federation.local(parties, id="id") as federation,
        pytest.raises(InputError, match=r"bank: .*region.*atlantis"),
    ):
        federation.predict(saved_models[0] / "poisson", to="insurer", out=out)
    assert out.read_text() == "earlier scores"


def test_format_1_model_still_loads(new_federation, new_table):
    """The first release wrote these, and the coefficients were rounded. Never regenerate them."""
    scores = new_federation.predict((FIXTURES / "model_format_1"), to="insurer").scores
    rows = new_table[:-10]
    linear = (
        -0.5 + 0.01 * rows.age + 0.25 * (rows.region == "north") - 0.125 * (rows.region == "south")
    )
    expected = rows.exposure * np.exp(linear + 0.05 * np.log(rows.income) - 0.02 * rows.tenure)
    np.testing.assert_allclose(scores.prediction, expected, rtol=1e-9)
