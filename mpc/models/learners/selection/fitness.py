"""A column mask's fitness at one site: the hold-out accuracy of five nearest neighbours."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from mpc.ring import Floats

ColumnMask = NDArray[np.bool_]

MIN_CLASS_ROWS = 5  # Of each class, for a site to search.
_MAX_ROWS = 1500  # A larger site searches on a sample of this many.
_MAJORITY = 3


class BudgetExhaustedError(Exception):
    """The search has made `budget` evaluations."""


class FitnessFunction:
    """Evaluates masks on a hold-out of a third of each class, and records the best one.

    `x` is (columns, rows), standardised. `on_evaluation` is called before each evaluation.
    """

    def __init__(
        self,
        x: Floats,
        y: Floats,
        budget: int,
        rng: np.random.Generator,
        on_evaluation: Callable[[], None],
    ) -> None:
        training_rows, holdout_rows, fraction = [], [], min(1, _MAX_ROWS / len(y))
        for value in (0, 1):
            rows = rng.permutation(np.flatnonzero(y == value))
            rows = rows[: max(MIN_CLASS_ROWS, round(fraction * len(rows)))]
            holdout_rows.append(rows[: len(rows) // 3])
            training_rows.append(rows[len(rows) // 3 :])
        self.training = [x[:, rows].astype(np.float32) for rows in training_rows]  # Per class.
        self._holdout = x[:, np.concatenate(holdout_rows)].astype(np.float32)
        self._holdout_labels = y[np.concatenate(holdout_rows)] == 1
        self.column_count = len(x)
        self.budget = budget
        self.evaluation_count = 0
        self._on_evaluation = on_evaluation
        self.best_mask: ColumnMask = np.ones(len(x), bool)
        self._best_fitness = -np.inf

    def __call__(self, mask: ColumnMask) -> float:
        """Return the fitness of `mask`. Between equally accurate masks, the smaller wins."""
        if self.evaluation_count == self.budget:
            raise BudgetExhaustedError
        self._on_evaluation()
        self.evaluation_count += 1
        if not mask.any():
            return -np.inf
        value = self.compute_accuracy(mask) - float(mask.mean()) / (2 * len(self._holdout_labels))
        if value > self._best_fitness:
            self.best_mask, self._best_fitness = mask.copy(), value
        return value

    def compute_accuracy(self, mask: ColumnMask) -> float:
        """Score by majority: a class has three of the five nearest if its third is the nearer."""
        holdout, third_nearest = self._holdout[mask].T * np.float32(-2), []
        for rows in self.training:
            training = rows[mask]
            distances = holdout @ training
            distances += np.einsum("cr,cr->r", training, training)
            distances.partition(_MAJORITY - 1, axis=1)
            third_nearest.append(distances[:, _MAJORITY - 1])
        return float(np.mean((third_nearest[1] < third_nearest[0]) == self._holdout_labels))
