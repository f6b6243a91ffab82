"""Each class's distribution of one bag, by maximum likelihood with Laplace smoothing."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, gammaln, logsumexp, softmax, zeta

from mpc.disclosure import Disclosure
from mpc.models.learners.bags.forms import DirichletForm, LinearForm, PolyaForm
from mpc.models.learners.bags.options import BagOptions
from mpc.models.learners.descent import minimize_pooled_loss
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats

_MEAN_ALPHA_RANGE = 1e-8, 1e8  # Identical bags would give an infinite alpha.


def fit_generative(
    sums: SecureSum, options: BagOptions, form: LinearForm, membership: Floats, sizes: Floats
) -> tuple[Floats, Floats, Stop]:
    """Return the weights and the bag's bias term. `membership` is one-hot, (rows, classes).

    Opens: each class's totals in each bucket or, for the Polya form, a sequence of gradients.
    """
    smoothing, no_bias = options.smoothing, np.zeros(len(sizes))
    if isinstance(form, PolyaForm):
        weights, stop = _fit_polya(sums, options, form, membership)
        return weights, no_bias, stop
    if isinstance(form, DirichletForm):
        means = sums.sum_floats(form.compute_totals(membership), Disclosure.BAG_TOTALS) / sizes
        log_buckets = np.log(len(means))
        alpha = np.column_stack([_fit_dirichlet(mean - log_buckets) for mean in means.T])
        total = alpha.sum(axis=0)
        bias = gammaln(total) - gammaln(alpha).sum(axis=0) - total * log_buckets
        return np.log(alpha), bias, Stop.CONVERGED
    local_totals = form.compute_gradient(no_bias, membership).astype(np.int64)
    totals = sums.sum_integers(local_totals, Disclosure.BAG_TOTALS) + smoothing
    if options.form == "bernoulli":
        present = totals / (sizes + 2 * smoothing)
        absent = np.log1p(-present)
        return np.log(present) - absent, absent.sum(axis=0), Stop.CONVERGED
    return np.log(totals / totals.sum(axis=0)), no_bias, Stop.CONVERGED


def _fit_dirichlet(mean_logs: Floats) -> Floats:
    """Solve digamma(alpha) = digamma(sum alpha) + mean_logs, as a search for the sum."""
    distinct, indices = np.unique(mean_logs, return_inverse=True)  # Rare buckets often tie.

    def compute_alpha(log_total: float) -> Floats:
        return _invert_digamma(digamma(np.exp(log_total)) + distinct)[indices]

    def compute_excess(log_total: float) -> float:
        return float(np.log(compute_alpha(log_total).sum()) - log_total)

    low, high = np.log(np.multiply(_MEAN_ALPHA_RANGE, len(mean_logs)))
    if len(mean_logs) == 1:
        return np.ones(1)
    root = high if compute_excess(high) >= 0 else brentq(compute_excess, low, high, xtol=1e-10)
    return compute_alpha(root)


def _invert_digamma(y: Floats) -> Floats:
    """Solve digamma(x) = `y` by Newton's method, starting from the nearer asymptote."""
    x: Floats = np.where(y >= -2.22, np.exp(y) + 0.5, -1 / (np.minimum(y, -1) + np.euler_gamma))
    for _ in range(5):
        x -= (digamma(x) - y) / zeta(2, x)
    return x


def _fit_polya(
    sums: SecureSum, options: BagOptions, form: PolyaForm, membership: Floats
) -> tuple[Floats, Stop]:
    """Smoothing adds bags of one value, one for each bucket, which say nothing of concentration.

    The unknowns are scaled by the root of each bucket's count, which is about their curvature.
    """
    local_counts = form.count_rows(membership).astype(np.int64)
    row_counts = sums.sum_integers(local_counts, Disclosure.BAG_TOTALS)
    counts, smoothing = row_counts + options.smoothing, options.smoothing
    root = np.sqrt(counts)

    def compute_local_loss(point: Floats) -> tuple[float, Floats]:
        weights = point / root
        loss = -float(np.vdot(form.compute_scores(weights), membership))
        return loss, -form.compute_gradient(weights, membership) / root

    def compute_prior_loss(point: Floats) -> tuple[float, Floats]:
        weights = point / root
        loss = len(weights) * logsumexp(weights, axis=0).sum() - weights.sum()
        return smoothing * loss, smoothing * (len(weights) * softmax(weights, axis=0) - 1) / root

    start = np.log(counts / counts.mean(axis=0)) * root
    point, stop = minimize_pooled_loss(
        sums, compute_local_loss, compute_prior_loss, start, options.steps
    )
    return point / root, stop
