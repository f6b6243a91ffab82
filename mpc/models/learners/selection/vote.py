"""Each site searches its own rows for a mask, and the masks are averaged by the secure sum."""

from contextlib import suppress

import numpy as np

from mpc.disclosure import Disclosure
from mpc.models.learners.correlation import compute_reciprocal
from mpc.models.learners.selection.firefly import Iwof, Swarm
from mpc.models.learners.selection.fitness import (
    MIN_CLASS_ROWS,
    BudgetExhaustedError,
    ColumnMask,
    FitnessFunction,
)
from mpc.models.learners.selection.options import SelectionOptions
from mpc.protocols.aggregation.secure_sum import SecureSum, require_sites
from mpc.ring import Floats

_SYNC_INTERVAL = 200  # Evaluations.


def compute_votes(
    sums: SecureSum, options: SelectionOptions, x: Floats, y: Floats, min_rows: int
) -> Floats:
    """Return the fraction of searching sites that chose each column of `x`, (columns, rows).

    A site with fewer than `min_rows` rows of either class abstains.
    Opens: how many sites searched, and the fractions.
    """
    threshold = max(min_rows, MIN_CLASS_ROWS)
    can_search = min(np.sum(y == 0), np.sum(y == 1)) >= threshold
    voter_count = int(sums.sum_integers([can_search], Disclosure.VOTES)[0])
    require_sites(voter_count, f"sites with {threshold} rows of each class")
    synchronizer, mask = _SiteSynchronizer(sums), np.zeros(len(x), bool)
    if can_search:
        rng = np.random.default_rng([options.seed, sorted(sums.sites).index(sums.session.role)])
        objective = FitnessFunction(x, y, options.evaluations, rng, synchronizer.record_evaluation)
        mask = search_mask(options, objective, rng)
    while synchronizer.evaluation_count < options.evaluations:
        synchronizer.record_evaluation()
    return sums.sum_integers(mask, Disclosure.VOTES) / voter_count


def search_mask(
    options: SelectionOptions, objective: FitnessFunction, rng: np.random.Generator
) -> ColumnMask:
    """Return the fittest mask that `options.search` evaluates."""
    with suppress(BudgetExhaustedError):
        if options.search == "filter":
            _search_by_correlation(objective)
        elif options.search == "random":
            while True:
                objective(rng.random(objective.column_count) < 0.5)
        else:
            swarm_class = Iwof if options.search == "iwof" else Swarm
            swarm_class(objective, options.fireflies, rng).run_search()
    return objective.best_mask


def _search_by_correlation(objective: FitnessFunction) -> None:
    """Rank the columns by their correlation with the class, and try the best 1, 2, 3 and so on."""
    first, second = objective.training
    gap = np.abs(first.mean(axis=1) - second.mean(axis=1))
    std = np.hstack([first, second]).std(axis=1)
    ranks = np.argsort(np.argsort(-gap * compute_reciprocal(std)))
    for last in range(objective.column_count):
        objective(ranks <= last)


class _SiteSynchronizer:
    """Synchronises the sites periodically, so that a cancelled or failed job ends promptly."""

    def __init__(self, sums: SecureSum) -> None:
        self._sums, self.evaluation_count = sums, 0

    def record_evaluation(self) -> None:
        self.evaluation_count += 1
        if self.evaluation_count % _SYNC_INTERVAL == 0:
            self._sums.sum_integers([0], Disclosure.VOTES)
            self._sums.session.progress.iteration = self.evaluation_count
