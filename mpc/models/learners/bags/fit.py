"""Fit a bag classifier. Every total is a sum over rows, so the result is the pooled fit."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.learners.bags import distances
from mpc.models.learners.bags.discriminative import fit_discriminative
from mpc.models.learners.bags.forms import Counts, create_form
from mpc.models.learners.bags.generative import fit_generative
from mpc.models.learners.bags.model import BagModel, select_buckets
from mpc.models.learners.bags.options import AGGREGATES, MAX_CLASSES, MAX_PARAMETERS, BagOptions
from mpc.models.learners.logit import deal_logit
from mpc.models.row_split.disclosure_checks import PooledCountChecker
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.protocols.reveal import broadcast_integers
from mpc.ring import Floats


def find_common_buckets(
    checker: PooledCountChecker, bags: Mapping[str, Counts], min_rows: int
) -> list[NDArray[np.intp]]:
    """Return each bag's buckets that occur in at least `min_rows` and policy.min_rows rows.

    Under a policy, a bucket that is absent from only a few rows is also excluded.
    Opens: one bit for each bucket, which does not say why it was excluded.
    """
    sums, threshold, bucket_indices = checker.sums, max(min_rows, checker.min_rows), []
    has_policy = checker.min_rows > 1
    for name, counts in bags.items():
        row_counts = np.bincount(counts.indices, minlength=counts.shape[1])
        row_counts = sums.session.ledger.release(Disclosure.BAG_TOTALS, sums.sites, row_counts)
        if threshold > 1:
            # Double the counts and add one, so that an empty bucket is also below the threshold.
            absent_counts = [2 * (counts.shape[0] - row_counts)] if has_policy else []
            doubled_counts = np.column_stack([2 * row_counts + sums.is_leader, *absent_counts])
            common = ~checker.detect_small_counts(doubled_counts, 2 * threshold)
        else:
            common = sums.compute_or(row_counts, Disclosure.BAG_TOTALS)
        if not common.any():
            suffix = ", and missing from none or as many" * has_policy
            raise InputError(f"no value of {name!r} is in {threshold:,} row(s) or more{suffix}")
        bucket_indices.append(np.flatnonzero(common))
    return bucket_indices


def fit_bags(
    sums: SecureSum,
    options: BagOptions,
    bags: Sequence[Counts],
    buckets: list[NDArray[np.intp]],
    labels: NDArray[np.intp],
    class_count: int,
) -> tuple[BagModel, Stop]:
    """Fit the classifier. `labels` start at 0, and every class must occur at some site."""
    widths = [len(indices) for indices in buckets]
    _check_size(options, widths, class_count)
    _broadcast_class_count(sums, class_count)
    bags, membership = select_buckets(bags, buckets), np.eye(class_count)[labels]
    local_sizes = np.bincount(labels, minlength=class_count)
    sizes = sums.sum_integers(local_sizes, Disclosure.POOLED_COUNTS) * 1.0
    progress = sums.session.progress
    progress.stage, progress.rows = "fitting", int(sizes.sum())
    bias, stop = np.log(sizes / sizes.sum()), Stop.CONVERGED
    top: Floats = np.zeros((0, class_count))
    weights: list[Floats] = []
    if options.model in AGGREGATES:
        for counts in bags:
            local_totals = np.asarray(counts.T @ membership, np.int64)
            weights.append(sums.sum_integers(local_totals, Disclosure.BAG_TOTALS) / sizes)
        x = distances.compute_distances(options, bags, weights)
        if options.fits_regressions:
            top, stop = distances.fit_regressions(sums, x, membership, options.l2 / sizes.sum())
            bias = np.zeros(class_count)
        else:
            top = distances.fit_gaussians(sums, x, membership, sizes)
        return BagModel(options, buckets, weights, bias, top), stop
    forms = [create_form(options.form, counts, options.smoothing) for counts in bags]
    if options.is_discriminative:
        weights, bias, stop = fit_discriminative(sums, options, forms, widths, membership)
    else:
        for form in forms:
            fitted, term, form_stop = fit_generative(sums, options, form, membership, sizes)
            weights.append(fitted)
            bias, stop = bias + term, stop if form_stop is Stop.CONVERGED else form_stop
    return BagModel(options, buckets, weights, bias, top), stop


def deal_bags(sums: SecureSum, options: BagOptions) -> None:
    """Run the dealer's role in `fit_bags`."""
    class_count = _broadcast_class_count(sums, 0)
    for _ in range(distances.count_regressions(class_count) * options.fits_regressions):
        deal_logit(sums, penalised=True)


def _broadcast_class_count(sums: SecureSum, class_count: int) -> int:
    label, recipients = sums.session.roles.label, sums.session.roles.all_roles
    return broadcast_integers(sums.session, label, class_count, 1, Disclosure.SIZES, recipients)[0]


def _check_size(options: BagOptions, widths: Sequence[int], class_count: int) -> None:
    if not 2 <= class_count <= MAX_CLASSES:
        raise InputError(f"a bag classifier needs 2 to {MAX_CLASSES} classes, not {class_count:,}")
    if sum(widths) > (max_buckets := MAX_PARAMETERS // class_count):
        raise InputError(
            f"with {class_count} classes a model may use {max_buckets:,} buckets, not"
            f" {sum(widths):,}: raise min_rows, or lower buckets"
        )
    if options.model in AGGREGATES:
        distances.count_distances(options, len(widths), class_count)
