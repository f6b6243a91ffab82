"""Bag classifiers across sites, against scikit-learn and SciPy's densities on the pooled rows."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB

from mpc.errors import InputError
from mpc.models.learners.bags.options import MODELS
from support.cluster import Cluster
from support.methods import (
    are_terms_uniform,
    get_disclosure_names,
    get_received_steps,
    remove_masks,
    run_bag_classifier,
)

ROW_COUNT = 240


def simulate_bags(classes):
    """Return two Polya bags and labels, sorted by class so that some sites lack a class."""
    rng = np.random.default_rng(classes)
    y = np.sort(rng.integers(0, classes, ROW_COUNT))
    bags = []
    for width in (7, 4):
        alpha = rng.uniform(0.5, 2, (classes, width))
        bags.append(
            np.array([rng.multinomial(rng.integers(1, 15), rng.dirichlet(alpha[c])) for c in y])
        )
    return bags, y


def fit_classifier(bags, y, model, **options):
    sparse = [csr_array(bag * 1.0) for bag in bags]
    actual = run_bag_classifier(sparse, y, model, **options)
    return actual, actual.predict_probabilities(sparse)


def create_logistic():
    return LogisticRegression(tol=1e-10, max_iter=10_000)


def predict_reference(reference, x, y):
    return reference.fit(x, y).predict_proba(x)


@pytest.mark.parametrize("classes", [2, 3])
def test_linear_models_match_scikit_learn(classes):
    bags, y = simulate_bags(classes)
    stacked, prior = np.hstack(bags), np.log(np.bincount(y) / ROW_COUNT)
    joint_logs = [MultinomialNB().fit(bag, y).predict_joint_log_proba(bag) for bag in bags]
    expected = {
        "mode": predict_reference(
            CategoricalNB(), np.transpose([bag.argmax(axis=1) for bag in bags]), y
        ),
        "bernoulli": predict_reference(BernoulliNB(), stacked, y),
        "multinomial": softmax(sum(joint_logs) - prior, axis=1),
        "discriminative-bernoulli": predict_reference(create_logistic(), stacked > 0, y),
        "discriminative-multinomial": predict_reference(create_logistic(), stacked, y),
    }
    for model, probabilities in expected.items():
        tolerance = 1e-4 if "-" in model else 1e-12
        np.testing.assert_allclose(fit_classifier(bags, y, model)[1], probabilities, atol=tolerance)


@pytest.mark.parametrize(
    ("model", "distance", "classes"),
    [
        ("ccvd-nb", "cosine", 3),
        ("dccvd-nb", "euclidean", 3),
        ("ccvd-lr", "euclidean", 2),
        ("dccvd-lr", "cosine", 3),
    ],
)
def test_the_distance_models_match_scikit_learn(model, distance, classes):
    bags, y = simulate_bags(classes)
    x = [cdist(bag, [bag[y == c].mean(axis=0) for c in range(classes)], distance) for bag in bags]
    if model.startswith("d"):
        x = [d[:, [0, 0, 1]] - d[:, [1, 2, 2]] for d in x]
    reference = GaussianNB() if model.endswith("nb") else OneVsRestClassifier(create_logistic())
    actual = fit_classifier(bags, y, model, distance=distance)[1]
    tolerance = 1e-9 if model.endswith("nb") else 1e-3
    np.testing.assert_allclose(
        actual, predict_reference(reference, np.hstack(x), y), atol=tolerance
    )


def compute_log_densities(form, bag, log_alpha):
    """Return SciPy's log densities, with shape (rows, classes)."""
    alphas = np.exp(log_alpha).reshape(bag.shape[1], -1).T
    if form == "polya":
        actual = [stats.dirichlet_multinomial.logpmf(bag, a, bag.sum(axis=1)) for a in alphas]
    else:
        actual = [stats.dirichlet.logpdf((bag + 1).T / (bag + 1).sum(axis=1), a) for a in alphas]
    return np.transpose(actual)


@pytest.mark.parametrize("form", ["dirichlet", "polya"])
def test_generative_fits_maximise_the_pooled_likelihood(form):
    (bag, _), y = simulate_bags(3)
    model, probabilities = fit_classifier([bag], y, form)

    def compute_likelihood(w):
        smoothing = (
            compute_log_densities(form, np.eye(7, dtype=int), w).sum() if form == "polya" else 0
        )
        return compute_log_densities(form, bag, w)[np.arange(ROW_COUNT), y].sum() + smoothing

    assert np.abs(approx_fprime(model.weights[0].ravel(), compute_likelihood, 1e-6)).max() < 0.01
    joint = compute_log_densities(form, bag, model.weights[0]) + np.log(np.bincount(y))
    np.testing.assert_allclose(probabilities, softmax(joint, axis=1), atol=1e-9)


@pytest.mark.parametrize("form", ["dirichlet", "polya"])
def test_discriminative_fits_maximise_the_penalised_conditional_likelihood(form):
    (bag, _), y = simulate_bags(3)
    model, probabilities = fit_classifier([bag], y, f"discriminative-{form}")
    weights = model.weights[0].ravel()
    bias = (np.log(probabilities) - compute_log_densities(form, bag, weights))[0]

    def compute_objective(point):
        logs = log_softmax(compute_log_densities(form, bag, point[3:]) + point[:3], axis=1)
        return logs[np.arange(ROW_COUNT), y].sum() - point[3:] @ point[3:] / 2

    assert np.abs(approx_fprime(np.r_[bias, weights], compute_objective, 1e-6)).max() < 0.01


@pytest.mark.parametrize("model", [name for name in MODELS if not name.endswith("-lr")])
def test_fit_matches_pooled_fit_with_empty_bags_and_sites(model):
    bags, y = simulate_bags(2)
    bags[1][::5] = 0
    pooled = fit_classifier(bags, y, model, parts=np.split(np.arange(ROW_COUNT), [0, 0]))
    split = fit_classifier(bags, y, model, parts=np.split(np.arange(ROW_COUNT), [1, 1, 150]))
    np.testing.assert_allclose(split[1], pooled[1], atol=1e-3)


def test_only_multinomial_ignores_concentration():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    bag = np.array([rng.multinomial(30, rng.dirichlet([(0.2, 5)[c]] * 10)) for c in y])
    for model in ("multinomial", "bernoulli", "dirichlet", "polya"):
        accuracy = np.mean(fit_classifier([bag], y, model)[1].argmax(axis=1) == y)
        assert accuracy < 0.6 if model == "multinomial" else accuracy > 0.9


@pytest.mark.parametrize("limit", [{"minimum": 10}, {"min_rows": 10}])
def test_buckets_used_by_few_rows_are_excluded(limit):
    (bag, _), y = simulate_bags(2)
    rare = np.zeros((ROW_COUNT, 3), int)
    rare[:216:24, 0], rare[::24, 1] = 50, 1  # Nine rows, ten, and none.
    model, _ = fit_classifier([np.c_[rare, bag]], y, "multinomial", **limit)
    assert model.buckets[0].tolist() == [1, *range(3, 10)]


@pytest.mark.parametrize(
    ("limit", "expected_buckets"), [("minimum", [0, 3]), ("min_rows", [0, 1, 2, 3])]
)
def test_policy_excludes_buckets_absent_from_few_rows(limit, expected_buckets):
    bag = np.ones((ROW_COUNT, 4), int)
    bag[0, 1] = bag[:216:24, 2] = bag[::24, 3] = 0  # No row lacks it; one does, nine, and ten.
    model, _ = fit_classifier([bag], np.arange(ROW_COUNT) % 2, "multinomial", **{limit: 10})
    assert model.buckets[0].tolist() == expected_buckets


def test_invalid_bag_input_is_rejected():
    bags, y = simulate_bags(2)
    with pytest.raises(InputError, match="no value of 'bag1'"):
        fit_classifier([bags[0], bags[1] * 0], y, "mode")
    with pytest.raises(InputError, match="2 to 50 classes, not 1"):
        fit_classifier(bags, y * 0, "mode")
    with pytest.raises(InputError, match="at most 200 distances"):
        fit_classifier(bags, np.arange(ROW_COUNT) % 20, "dccvd-nb")
    with pytest.raises(InputError, match="may use 40,000 buckets"):
        fit_classifier([np.ones((50, 40_001))], np.arange(50), "mode")


@pytest.mark.parametrize("model", ["multinomial", "polya", "discriminative-bernoulli"])
def test_roles_receive_only_masked_terms_and_listed_disclosures(model, monkeypatch):
    fit_classifier(*simulate_bags(2), model, cluster=(cluster := Cluster(3, record=True)))
    assert get_received_steps(cluster, "dealer") == {"SIZES"}
    assert get_received_steps(cluster, "b") == {"sum key", "flag tags", "total", "SIZES"}
    gradients = set() if model == "multinomial" else {"GRADIENTS"}
    assert get_disclosure_names(cluster) == {"SIZES", "POOLED_COUNTS", "BAG_TOTALS", *gradients}
    assert are_terms_uniform(cluster)
    remove_masks(monkeypatch)
    fit_classifier(*simulate_bags(2), model, cluster=(cluster := Cluster(3, record=True)))
    assert not are_terms_uniform(cluster)
