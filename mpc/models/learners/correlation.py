"""The pooled correlation matrix of the sites' columns."""

import numpy as np

from mpc.disclosure import Disclosure
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats


def compute_pooled_correlation(
    sums: SecureSum, centred: Floats, std: Floats, row_count: int
) -> Floats:
    """Pool the correlations of `centred`, (columns, local rows). A constant column is all zeros.

    Opens: the matrix, which for indicator columns gives their cross-tables.
    """
    upper = np.triu_indices(len(centred))
    inverse = compute_reciprocal(std)
    local_matrix = (centred @ centred.T) * inverse * inverse[:, None] / row_count
    matrix = np.zeros(local_matrix.shape)
    matrix[upper] = matrix.T[upper] = sums.sum_floats(local_matrix[upper], Disclosure.CORRELATIONS)
    return matrix


def compute_reciprocal(values: Floats) -> Floats:
    """Return 1 / `values`, or 0 where a value is 0."""
    result: Floats = np.divide(1, values, out=np.zeros(values.shape), where=values != 0)
    return result
