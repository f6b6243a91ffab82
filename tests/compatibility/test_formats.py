"""Row-split models saved by the first release still load. Never regenerate the fixtures."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ssglm import Federation
from support.paths import FIXTURES

X = np.array([-1.0, 2.0])


@pytest.fixture(scope="module")
def score_model():
    rows = pd.DataFrame({"x": X, "words": ["goal", "vote"]})
    with Federation.local({"north": rows}) as federation:
        yield lambda directory: federation.predict(FIXTURES / directory, to="north").scores


def test_expectiles_in_format_2(score_model):
    scores = score_model("model_format_2")
    np.testing.assert_allclose(scores["prediction_0.1"], -0.83929222 + 1.01875357 * X, rtol=1e-7)
    np.testing.assert_allclose(scores["prediction_0.9"], 0.77015297 + 1.02550109 * X, rtol=1e-7)


def test_a_selection_in_format_3(score_model):
    """scikit-learn gave these coefficients for the same rows."""
    scores = score_model("model_format_3/selection")
    np.testing.assert_allclose(scores.prediction, expit(-0.046148 + 0.765655 * X), rtol=1e-4)


def test_bags_in_format_3(score_model):
    """It was fitted to 139 rows of sport, "goal the", and 161 of news, "vote the"."""
    rows = np.array([139, 161])
    odds = rows * np.array([[140, 1], [1, 162]]) / (2 * rows + 3)
    scores = score_model("model_format_3/bags")
    assert scores.prediction.tolist() == ["sport", "news"]
    np.testing.assert_allclose(scores.probability_sport, odds[:, 0] / odds.sum(axis=1))
