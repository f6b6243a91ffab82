"""Feature search, voting and networks, against scikit-learn and explicit formulas."""

import numpy as np
import pytest
from numpy.polynomial.chebyshev import chebval
from scipy.optimize import minimize
from scipy.special import log_expit
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from mpc.errors import InputError
from mpc.models.learners.selection import firefly, vote
from mpc.models.learners.selection.fitness import FitnessFunction
from mpc.models.learners.selection.networks import Network, apply_convolution
from mpc.models.learners.selection.options import SelectionOptions
from support.cluster import Cluster
from support.methods import (
    are_terms_uniform,
    get_disclosure_names,
    get_received_steps,
    remove_masks,
    run_selection,
)

ROW_COUNT = 600


@pytest.fixture(scope="module")
def xor_data():
    """The class is the sign of the first two columns' product. The other six are noise."""
    x = np.random.default_rng(0).normal(size=(ROW_COUNT, 8))
    return (x + 3) * np.arange(1, 9), (x[:, 0] * x[:, 1] > 0) * 1.0


def create_fitness(x, y, budget):
    return FitnessFunction(scale(x).T, y, budget, np.random.default_rng(0), lambda: None)


def test_fitness_is_five_neighbour_holdout_accuracy(xor_data):
    actual, mask = create_fitness(*xor_data, 1), np.arange(8) < 4
    training = np.hstack(actual.training).T[:, mask]
    labels = np.repeat([0, 1], [rows.shape[1] for rows in actual.training])
    holdout = actual._holdout.T[:, mask]
    assert len(np.unique(np.r_[training, holdout], axis=0)) == ROW_COUNT
    expected = KNeighborsClassifier(5).fit(training, labels).score(holdout, actual._holdout_labels)
    assert actual.compute_accuracy(mask) == pytest.approx(expected)


@pytest.mark.parametrize("search", ["iwof", "firefly", "random"])
def test_search_uses_its_budget_and_finds_an_interacting_pair(xor_data, search):
    fitness = create_fitness(*xor_data, 600)
    options = SelectionOptions(search, fireflies=20)
    mask = vote.search_mask(options, fitness, np.random.default_rng(1))
    assert fitness.evaluation_count == 600
    assert mask[:2].all()
    assert mask.sum() <= 3


def test_filter_selects_marginally_predictive_columns(xor_data):
    x = scale(xor_data[0])
    actual = run_selection(
        x, x[:, 3] + x[:, 6] > 0, search="filter", evaluations=8, classifier="none"
    )
    assert actual.chosen.tolist() == [3, 6]


def test_the_local_moves_rearrange_and_the_opposition_is_orthogonal():
    rng, position = np.random.default_rng(3), np.linspace(0.1, 0.9, 15)
    swap, insert, reverse = firefly.generate_local_moves(position, rng)
    low, high = np.flatnonzero(swap != position)
    assert insert.tolist() == np.insert(np.delete(position, high), low, position[high]).tolist()
    assert reverse[low : high + 1].tolist() == position[low : high + 1][::-1].tolist()
    combinations = (
        np.vstack([position, firefly.generate_opposites(position, np.zeros(15), rng)]) / position
    )
    np.testing.assert_allclose(combinations.T @ combinations, 16 * np.eye(15))


def test_votes_average_the_masks_of_eligible_sites(xor_data, monkeypatch):
    masks, search = [], vote.search_mask
    monkeypatch.setattr(vote, "search_mask", lambda *a: masks.append(search(*a)) or masks[-1])
    parts = np.split(np.arange(ROW_COUNT), [6, 200, 400])
    actual = run_selection(
        *xor_data, parts, evaluations=450, fireflies=10, threshold=0.6, classifier="none"
    )
    assert len(masks) == 3
    assert actual.votes == pytest.approx(np.mean(masks, axis=0))
    assert actual.chosen.tolist() == np.flatnonzero(np.sum(masks, axis=0) >= 2).tolist()
    with pytest.raises(InputError, match="3 sites with 150 rows of each class or more, not 0"):
        run_selection(*xor_data, minimum=150)


def test_convolution_matches_explicit_sum():
    rng = np.random.default_rng(0)
    nodes, metric, filters = (rng.normal(size=shape) for shape in [(3, 5, 1), (3, 3), (4, 3)])
    neighbours, x = rng.integers(0, 5, (5, 2)), nodes[..., 0].T
    expected = [
        sum(chebval(np.tanh(x[j] @ metric @ x[i]), filters) * x[j] for j in neighbours[i])
        for i in range(5)
    ]
    np.testing.assert_allclose(
        apply_convolution(np, nodes, neighbours, metric, filters)[..., 0].T, expected
    )


def test_the_logistic_classifier_matches_scikit_learn(xor_data):
    x, y = xor_data[0], scale(xor_data[0])[:, 2] + xor_data[1] > 0.5
    expected = LogisticRegression(tol=1e-10).fit(scale(x), y).predict_proba(scale(x))[:, 1]
    actual = run_selection(x, y, search="all").predict_probabilities(x.T)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["sacnn", "dense"])
def test_network_training_matches_pooled_lbfgs(xor_data, kind):
    x, y = xor_data[0][:, :3], xor_data[1]
    parts = np.split(np.arange(ROW_COUNT), [1, 1, 250])
    actual = run_selection(x, y, parts, search="all", classifier=kind, l2=3, steps=8)
    network, z = Network(kind, actual.neighbours), scale(x).T

    def compute_loss(w):
        return (
            -log_expit((2 * y - 1) * network.compute_log_odds(np, w, z)).sum() + 1.5 * w[1:] @ w[1:]
        )

    start = network.initialize_weights(np.random.default_rng(0))
    expected = minimize(compute_loss, start, method="L-BFGS-B", options={"maxiter": 8}).x
    assert compute_loss(expected) < 0.95 * compute_loss(start)
    np.testing.assert_allclose(actual.weights, expected, atol=2e-3)


def test_neighbours_follow_correlations_and_roles_receive_only_totals(xor_data, monkeypatch):
    x, y = xor_data[0][:, :3], xor_data[1]
    options = {"evaluations": 20, "threshold": 0.1, "search": "random", "steps": 2}
    cluster = Cluster(3, record=True)
    actual = run_selection(x, y, cluster=cluster, classifier="sacnn", **options)
    nearest = np.argsort(-np.abs(np.corrcoef(x[:, actual.chosen].T)))
    assert actual.neighbours.tolist() == nearest.tolist()
    assert not get_received_steps(cluster, "dealer")
    assert get_received_steps(cluster, "b") == {"sum key", "flag tags", "total"}
    assert get_disclosure_names(cluster) == {
        "POOLED_COUNTS",
        "MOMENTS",
        "VOTES",
        "CORRELATIONS",
        "GRADIENTS",
    }
    assert are_terms_uniform(cluster)
    remove_masks(monkeypatch)
    run_selection(x, y, cluster=(cluster := Cluster(3, record=True)), classifier="none", **options)
    assert not are_terms_uniform(cluster)


def test_too_many_columns_are_refused_before_the_search(monkeypatch):
    monkeypatch.delattr(vote, "search_mask")
    with pytest.raises(InputError, match="at most 500 columns, not 501"):
        run_selection(np.eye(60, 501), np.arange(60) % 2)
