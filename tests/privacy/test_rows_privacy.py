"""What the roles of a row-split job receive, and what a sequence of totals would disclose."""

import numpy as np
import pytest
from scipy import stats

from mpc.disclosure import ANALYST, Disclosure
from support.cluster import Cluster
from support.sites import fit_expectiles, run_at_sites

TAU = 0.9


@pytest.fixture(scope="module")
def data():
    """Return a matrix of an intercept and five measurements, and the response."""
    rng = np.random.default_rng(4)
    x = np.c_[np.ones(3000), rng.normal(size=(3000, 5))]
    return x, x @ rng.normal(size=6) + rng.normal(size=3000) * np.exp(x[:, 1] / 2)


def compute_weights(x, y, beta, tau):
    return np.where(y > x @ beta, tau, 1 - tau)


def recover_rows(data, deviations, tau):
    """A gradient deviates from the last gradients' linear fit by the rows that changed side.

    One such row gives (2 tau - 1) |residual| x, whose first entry is the scale.
    """
    table, recovered = np.c_[data[0][:, 1:], data[1]], set()
    for beta, deviation in deviations:
        if size := deviation[0]:
            x = deviation / size
            for side in (-1, 1):
                candidate = np.r_[x[1:], x @ beta + side * size / (2 * tau - 1)]
                recovered |= set(np.flatnonzero(np.abs(table - candidate).max(axis=1) < 0.01))
    return recovered


def test_opened_gradient_totals_expose_a_row(data):
    x, y = data
    preconditioner = np.linalg.inv(x.T @ x)

    def run_descent(sums, rows):
        local_x, local_y, beta, history = x[rows], y[rows], np.zeros(6), []
        for _ in range(60):
            local_gradient = local_x.T @ (
                compute_weights(local_x, local_y, beta, TAU) * (local_y - local_x @ beta)
            )
            history.append((beta, sums.sum_floats(local_gradient, Disclosure.GRADIENTS)))
            beta = beta + preconditioner @ history[-1][1]
        return history

    history = run_at_sites(run_descent, np.array_split(np.arange(len(y)), 3))[1]
    betas, gradients = map(np.array, zip(*history, strict=True))
    points, recovered = np.c_[np.ones(len(betas)), betas], set()
    for start_index in range(10, 50):
        line = np.linalg.lstsq(points[start_index:], gradients[start_index:], rcond=1e-15)[0]
        earlier = [
            (betas[start_index - 1], gradients[start_index - 1] - points[start_index - 1] @ line)
        ]
        recovered |= recover_rows(data, earlier, TAU)
    assert recovered


def test_roles_receive_only_masked_terms_and_listed_disclosures(data):
    cluster = Cluster(4, record=True)
    fit_expectiles(data[0][:, 1:], data[1], [TAU], parts=4, cluster=cluster)
    steps = {role: {step for _, step, _ in messages} for role, messages in cluster.received.items()}
    assert steps["dealer"] == {"SIZES", "DECISIONS"}
    broadcast_steps = {"SIZES", "ALIASED", "DECISIONS", "NOISED_ITERATES", "COEFFICIENTS"}
    assert steps["b"] - {"flag tags"} == steps["c"] == {"sum key", "total", *broadcast_steps}
    for holder in "ad":
        terms = [a.tobytes() for _, step, a in cluster.received[holder] if step == "masked term"]
        counts = np.bincount(np.frombuffer(b"".join(terms), np.uint8))
        assert stats.chisquare(counts).pvalue > 1e-9
    sites = set("abcd")
    assert cluster.sessions["a"].ledger.entries == {
        Disclosure.POOLED_COUNTS: sites,
        Disclosure.MOMENTS: sites,
        Disclosure.SIZES: {*sites, "dealer"},
        Disclosure.DECISIONS: {*sites, "dealer"},
        Disclosure.ALIASED: sites,
        Disclosure.NOISED_ITERATES: sites,
        Disclosure.COEFFICIENTS: {*sites, ANALYST},
        Disclosure.DEVIANCE: {*sites, ANALYST},
        Disclosure.VARIANCES: {ANALYST},
        Disclosure.FLAGGED: {ANALYST},
    }


@pytest.mark.parametrize(
    ("method", "opened"),
    [
        ("paverage", {Disclosure.GRADIENTS}),
        ("psingle", {Disclosure.GRADIENTS, Disclosure.SITE_SOLUTION}),
    ],
)
def test_reference_methods_record_their_extra_disclosures(data, method, opened):
    cluster = Cluster(3)
    fit_expectiles(data[0][:, 1:], data[1], [TAU], method, cluster=cluster)
    recorded = cluster.sessions["b"].ledger.entries.keys()
    assert recorded & {Disclosure.GRADIENTS, Disclosure.SITE_SOLUTION} == opened
