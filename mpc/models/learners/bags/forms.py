"""A bag's score for each class: its log-likelihood, up to terms constant over rows or classes.

The weights are (buckets, classes). For the Dirichlet and Polya forms they are log alpha.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mpc.ring import Floats

type Counts = csr_array[np.float64, tuple[int, int]]  # (rows, buckets), with no duplicates.

_MAX_LOG_ALPHA = 40  # Prevents overflow at a line search's trial points.


class LinearForm:
    def __init__(self, x: Counts) -> None:
        self.x = x

    def compute_scores(self, weights: Floats) -> Floats:
        """Return the scores, (rows, classes)."""
        return np.asarray(self.x @ weights)

    def compute_gradient(self, weights: Floats, row_weights: Floats) -> Floats:
        """Return the gradient in `weights` of the sum of `row_weights` times the scores."""
        return np.asarray(self.x.T @ row_weights)


class DirichletForm(LinearForm):
    """The Dirichlet log-density of the proportions (x + s) / (n + s V).

    Their logs are log(1 + x / s) - log(1 + n / (s V)) - log V, of which the first is sparse, the
    second is the same in every bucket, and the third goes with the normaliser into the bias.
    """

    def __init__(self, counts: Counts, smoothing: float) -> None:
        super().__init__(_replace_values(counts, np.log1p(counts.data / smoothing)))
        self.shift = np.log1p(counts.sum(axis=1) / (smoothing * counts.shape[1]))

    def compute_scores(self, weights: Floats) -> Floats:
        alpha = _compute_alpha(weights)
        return np.asarray(super().compute_scores(alpha) - np.outer(self.shift, alpha.sum(axis=0)))

    def compute_gradient(self, weights: Floats, row_weights: Floats) -> Floats:
        return _compute_alpha(weights) * self.compute_totals(row_weights)

    def compute_totals(self, row_weights: Floats) -> Floats:
        """Return each bucket's total of log(V times the proportion), weighted by `row_weights`."""
        return np.asarray(self.x.T @ row_weights - self.shift @ row_weights)


class PolyaForm(LinearForm):
    """A value's m-th repeat scores log(alpha + m), and a bag's m-th value -log(sum alpha + m).

    So `x` has a column for each bucket and repeat that occurs here, and no gamma function is
    needed, whose differences would lose their digits as alpha grows.
    """

    def __init__(self, counts: Counts) -> None:
        sizes, (rows, buckets) = counts.data.astype(np.intp), counts.shape
        ends = np.r_[0, np.cumsum(sizes)]
        repeats = np.arange(ends[-1]) - np.repeat(ends[:-1], sizes)
        pair_codes = repeats * buckets + np.repeat(counts.indices, sizes)
        pairs, indices = np.unique(pair_codes, return_inverse=True)
        starts = ends[counts.indptr]
        super().__init__(csr_array((np.ones(len(indices)), indices, starts), (rows, len(pairs))))
        self._repeat, self._bucket = np.divmod(pairs, buckets)
        self._bucket_indicators = _build_indicators(self._bucket, buckets).T
        self._lengths = np.diff(starts)
        self._positions = np.arange(self._lengths.max(initial=0))[:, None]

    def compute_scores(self, weights: Floats) -> Floats:
        alpha = _compute_alpha(weights)
        values: Floats = super().compute_scores(np.log(alpha[self._bucket] + self._repeat[:, None]))
        values -= self._sum_by_length(np.log(alpha.sum(axis=0) + self._positions))
        return values

    def compute_gradient(self, weights: Floats, row_weights: Floats) -> Floats:
        alpha = _compute_alpha(weights)
        denominators = alpha[self._bucket] + self._repeat[:, None]
        pairs = super().compute_gradient(weights, row_weights) / denominators
        length_terms = self._sum_by_length(1 / (alpha.sum(axis=0) + self._positions))
        common = (row_weights * length_terms).sum(axis=0)
        return np.asarray(alpha * (self._bucket_indicators @ pairs - common))

    def count_rows(self, membership: Floats) -> Floats:
        """Count the rows of each class that use each bucket."""
        first_occurrences = (self.x.T @ membership) * (self._repeat == 0)[:, None]
        return np.asarray(self._bucket_indicators @ first_occurrences)

    def _sum_by_length(self, terms: Floats) -> Floats:
        """Return, for each row, the sum of the first n `terms`, where n is its bag's length."""
        cumulative = np.cumulative_sum(terms, axis=0, include_initial=True)
        return np.asarray(cumulative[self._lengths])


def create_form(name: str, counts: Counts, smoothing: float) -> LinearForm:
    if name == "dirichlet":
        return DirichletForm(counts, smoothing)
    if name == "polya":
        return PolyaForm(counts)
    if name == "mode":
        return LinearForm(_indicate_modes(counts))
    if name == "bernoulli":
        return LinearForm(_replace_values(counts, np.ones(counts.nnz)))
    return LinearForm(counts)


def _build_indicators(indices: NDArray[np.intp], width: int) -> Counts:
    """Return a one-hot row for each of `indices`."""
    size = len(indices)
    return csr_array((np.ones(size), indices, np.arange(size + 1)), (size, width))


def _indicate_modes(counts: Counts) -> Counts:
    """Mark each row's most frequent bucket, the lowest if several tie. An empty bag has none."""
    sizes = np.diff(counts.indptr)
    order = np.lexsort((counts.indices, -counts.data, np.repeat(np.arange(len(sizes)), sizes)))
    modes = counts.indices[order[counts.indptr[:-1][sizes > 0]]]
    return csr_array((np.ones(len(modes)), modes, np.r_[0, np.cumsum(sizes > 0)]), counts.shape)


def _replace_values(counts: Counts, values: Floats) -> Counts:
    return csr_array((values, counts.indices, counts.indptr), counts.shape)


def _compute_alpha(weights: Floats) -> Floats:
    return np.exp(np.clip(weights, -_MAX_LOG_ALPHA, _MAX_LOG_ALPHA))
