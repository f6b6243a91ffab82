"""The firefly search, and IWOF (Zhong, Chen and Chen). Both run until the budget is exhausted.

A firefly is a point in [-1, 1]^columns, and its mask is where that is positive.
"""

import numpy as np
from scipy.linalg import hadamard

from mpc.models.learners.selection.fitness import FitnessFunction
from mpc.ring import Floats

_ATTRACTION, _ABSORPTION, _NOISE = 1.0, 1.0, 0.5
_INERTIA = (0.9, 1.0), (0.8, 0.9)  # Its range in each half of the run.
# The two-level orthogonal array L16. Its first row is all False.
_ORTHOGONAL_ARRAY = hadamard(16)[:, 1:] < 0


class Swarm:
    """The firefly algorithm: each firefly moves toward every fitter one, unconditionally."""

    def __init__(self, objective: FitnessFunction, size: int, rng: np.random.Generator) -> None:
        self.objective, self.rng = objective, rng
        self.positions: Floats = rng.uniform(-1, 1, (size, objective.column_count))
        self.fitness = np.array([objective(position > 0) for position in self.positions])

    def run_search(self) -> None:
        while True:
            self.run_generation()

    def run_generation(self) -> None:
        self.positions = self.compute_moves(np.ones(len(self.positions)))
        self.fitness = np.array([self.objective(position > 0) for position in self.positions])

    def compute_moves(self, inertia: Floats) -> Floats:
        """Return w x + b0 exp(-g r^2) (fitter - x) + a noise, with r^2 the mean squared distance.

        The fittest firefly attracts last. Inertia and noise apply once in a generation.
        """
        positions = self.positions * inertia[:, None]
        for j in np.argsort(self.fitness):
            is_worse = self.fitness < self.fitness[j]
            gap = self.positions[j] - positions[is_worse]
            attraction = _ATTRACTION * np.exp(-_ABSORPTION * np.mean(gap**2, axis=1, keepdims=True))
            positions[is_worse] += attraction * gap
        return np.clip(positions + _NOISE * self.rng.uniform(-0.5, 0.5, positions.shape), -1, 1)


class Iwof(Swarm):
    """Adds random inertia, local moves for a firefly that fails to improve, and opposition."""

    def run_generation(self) -> None:
        rng = self.rng
        is_second_half = 2 * self.objective.evaluation_count > self.objective.budget
        inertia = rng.uniform(*_INERTIA[is_second_half], len(self.positions))
        for i, position in enumerate(self.compute_moves(inertia)):
            if not self._move_if_better(i, position):
                for candidate in generate_local_moves(self.positions[i], rng):
                    if self._move_if_better(i, candidate):
                        break
        i = int(rng.integers(len(self.positions)))
        for opposite in generate_opposites(self.positions[i], self.positions.mean(axis=0), rng):
            self._move_if_better(i, opposite)

    def _move_if_better(self, i: int, position: Floats) -> bool:
        """Move firefly `i` to `position` if that raises its fitness, and return whether it did."""
        fitness = self.objective(position > 0)
        if better := bool(fitness > self.fitness[i]):
            self.positions[i], self.fitness[i] = position, fitness
        return better


def generate_local_moves(position: Floats, rng: np.random.Generator) -> Floats:
    """Return a swap, an insertion and a reversal of `position` between two random columns."""
    low, high = np.sort(rng.choice(len(position), 2, replace=len(position) < 2))
    moves, span = np.tile(position, (3, 1)), slice(low, high + 1)
    moves[0, [low, high]] = position[[high, low]]
    moves[1, span] = np.roll(position[span], 1)
    moves[2, span] = position[span][::-1]
    return moves


def generate_opposites(position: Floats, centroid: Floats, rng: np.random.Generator) -> Floats:
    """Mix `position` and its reflection in `centroid` by the orthogonal array's rows."""
    groups = rng.permutation(len(position)) % _ORTHOGONAL_ARRAY.shape[1]
    reflection = np.clip(2 * centroid - position, -1, 1)
    return np.where(_ORTHOGONAL_ARRAY[1:, groups], reflection, position)
