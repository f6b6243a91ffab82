"""Select features by the sites' vote, and fit a classifier on them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from mpc.errors import InputError
from mpc.models.learners.correlation import compute_pooled_correlation, compute_reciprocal
from mpc.models.learners.logit import (
    create_site_rows,
    deal_logit,
    fit_logit,
    require_binary_response,
)
from mpc.models.learners.selection.networks import NEIGHBOUR_COUNT, Network
from mpc.models.learners.selection.options import MAX_COLUMNS, SelectionOptions
from mpc.models.learners.selection.training import BATCH_ROWS, train_network
from mpc.models.learners.selection.vote import compute_votes
from mpc.models.row_split.sample import SiteRows, centre_columns
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats


@dataclass(frozen=True)
class SelectionModel:
    """A fitted selection. `votes` covers every column, and the other arrays those `chosen`."""

    options: SelectionOptions
    votes: Floats
    chosen: NDArray[np.intp]
    mean: Floats = field(repr=False)
    spread: Floats = field(repr=False)
    neighbours: NDArray[np.intp] = field(repr=False)
    weights: Floats = field(repr=False)

    def predict_probabilities(self, columns: Floats) -> Floats:
        """Return the second class's probability for `columns`, (all columns, rows)."""
        network = Network(self.options.classifier, self.neighbours)
        x = (columns[self.chosen] - self.mean[:, None]) / self.spread[:, None]
        chunks = np.split(x, range(BATCH_ROWS, x.shape[1], BATCH_ROWS), axis=1)
        log_odds = [network.compute_log_odds(np, self.weights, chunk) for chunk in chunks]
        return np.asarray(expit(np.concatenate(log_odds)))


def fit_selection(
    sums: SecureSum, options: SelectionOptions, rows: SiteRows, min_rows: int = 0
) -> tuple[SelectionModel, Stop]:
    """Fit in place on `rows.columns`. A site searches only with `min_rows` rows of each class."""
    x, y, progress = rows.columns, rows.y, sums.session.progress
    if len(x) > MAX_COLUMNS:
        raise InputError(f"a selection takes at most {MAX_COLUMNS} columns, not {len(x):,}")
    require_binary_response(sums, rows)
    moments = centre_columns(sums, x, rows.terms, x)
    x *= compute_reciprocal(moments.spread)[:, None]
    if not moments.spread.any():
        raise InputError("a selection needs a column that is not constant")
    progress.stage, progress.rows = "searching", moments.row_count
    is_searching = options.search != "all"
    votes = compute_votes(sums, options, x, y, min_rows) if is_searching else np.ones(len(x))
    chosen = np.flatnonzero((votes >= options.threshold) & (moments.spread > 0))
    if not len(chosen):
        raise InputError(f"no column has {options.threshold:.0%} of the votes: lower threshold")
    progress.stage, progress.iteration = "fitting", 0
    x, neighbours = x[chosen], np.zeros((len(chosen), 0), np.intp)
    weights: Floats = np.zeros(0)
    stop = Stop.CONVERGED
    if options.classifier == "sacnn":
        neighbours = _find_neighbours(sums, x, moments.row_count)
    if options.classifier == "logistic":
        fit = fit_logit(sums, create_site_rows(x, y), options.l2 / moments.row_count)
        weights, stop = fit.coefficients, fit.stop
    elif options.classifier != "none":
        weights, stop = train_network(sums, options, Network(options.classifier, neighbours), x, y)
    scaling = moments.mean[chosen], moments.spread[chosen]
    return SelectionModel(options, votes, chosen, *scaling, neighbours, weights), stop


def deal_selection(sums: SecureSum, options: SelectionOptions) -> None:
    """Run the dealer's role in `fit_selection`."""
    if options.classifier == "logistic":
        deal_logit(sums, penalised=True)


def _find_neighbours(sums: SecureSum, x: Floats, row_count: int) -> NDArray[np.intp]:
    """Return the columns most correlated with each column, which form the convolution's graph."""
    matrix = compute_pooled_correlation(sums, x, np.ones(len(x)), row_count)
    return np.argsort(-np.abs(matrix), axis=1, kind="stable")[:, :NEIGHBOUR_COUNT]
