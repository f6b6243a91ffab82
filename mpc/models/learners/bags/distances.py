"""CCVD and DCCVD: a bag's distances to each class's mean, and the classifiers on top of them."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_expit

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.learners.bags.forms import Counts
from mpc.models.learners.bags.options import MAX_DISTANCES, BagOptions
from mpc.models.learners.correlation import compute_reciprocal
from mpc.models.learners.logit import create_site_rows, fit_logit
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats

_VARIANCE_FLOOR = 1e-9  # Over the largest pooled variance, as in scikit-learn.


def count_distances(options: BagOptions, bag_count: int, class_count: int) -> int:
    pair_count = class_count * (class_count - 1) // 2
    count = bag_count * (pair_count if options.model.startswith("d") else class_count)
    if count > MAX_DISTANCES:
        raise InputError(f"{options.model} takes at most {MAX_DISTANCES} distances, not {count:,}")
    return count


def compute_distances(
    options: BagOptions, bags: Sequence[Counts], means: Sequence[Floats]
) -> Floats:
    """Return the distances to `means`, (rows, distances). An empty bag has a cosine of zero."""
    parts = []
    for counts, mean in zip(bags, means, strict=True):
        cross, mean_norms = counts @ mean, np.sum(mean**2, axis=0)
        bag_norms: Floats = np.asarray(counts.power(2).sum(axis=1))[:, None]
        if options.distance == "cosine":
            distance = 1 - cross * compute_reciprocal(np.sqrt(bag_norms * mean_norms))
        else:
            distance = np.sqrt(np.maximum(bag_norms - 2 * cross + mean_norms, 0))
        if options.model.startswith("d"):
            first, second = np.triu_indices(len(mean_norms), 1)
            distance = distance[:, first] - distance[:, second]
        parts.append(distance)
    return np.hstack(parts)


def fit_gaussians(sums: SecureSum, x: Floats, membership: Floats, sizes: Floats) -> Floats:
    """Return the means stacked on the variances. Opens: both, for each distance and class."""
    mean = sums.sum_floats(x.T @ membership, Disclosure.MOMENTS) / sizes
    squares = (x.T - mean @ membership.T) ** 2
    variance = sums.sum_floats(squares @ membership, Disclosure.MOMENTS) / sizes
    proportions = sizes / sizes.sum()
    pooled = (variance + (mean - (mean @ proportions)[:, None]) ** 2) @ proportions
    return np.vstack([mean, variance + _VARIANCE_FLOOR * (pooled.max() or 1)])


def count_regressions(class_count: int) -> int:
    """Count the one-versus-rest regressions. Two classes need only one."""
    return class_count if class_count > 2 else 1


def fit_regressions(
    sums: SecureSum, x: Floats, membership: Floats, l2: float
) -> tuple[Floats, Stop]:
    """Return each class's intercept stacked on its coefficients. Opens: no gradient."""
    columns = np.ascontiguousarray(x.T)
    targets = membership.T[-count_regressions(membership.shape[1]) :]
    fits = [fit_logit(sums, create_site_rows(columns, y), l2) for y in targets]
    parameters = np.column_stack([fit.coefficients for fit in fits])
    stop = next((fit.stop for fit in fits if fit.stop is not Stop.CONVERGED), Stop.CONVERGED)
    return parameters if len(fits) > 1 else np.hstack([-parameters, parameters]), stop


def compute_distance_scores(options: BagOptions, x: Floats, parameters: Floats) -> Floats:
    """Score (rows, classes) with the `parameters` from `fit_gaussians` or `fit_regressions`."""
    if options.fits_regressions:
        return np.asarray(log_expit(parameters[0] + x @ parameters[1:]))
    mean, variance = np.split(parameters, 2)
    squares = [(x - m) ** 2 @ (1 / v) for m, v in zip(mean.T, variance.T, strict=True)]
    return np.asarray(-(np.column_stack(squares) + np.log(variance).sum(axis=0)) / 2)
