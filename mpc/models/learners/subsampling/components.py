"""Principal components of the pooled correlation matrix, and two tests of whether they suit it."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.learners.correlation import compute_pooled_correlation, compute_reciprocal
from mpc.models.row_split.sample import SiteRows, centre_columns
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats

_SINGULAR = 1e-11  # An eigenvalue, over the largest.


@dataclass(frozen=True)
class Components:
    """Principal components. Constant columns are excluded; `kmo` is NaN for a singular matrix."""

    rows: int
    mean: Floats
    spread: Floats
    eigenvalues: Floats  # Of all components, largest first.
    loadings: Floats  # (retained components, columns). Each one's largest entry is positive.
    kmo: float
    bartlett: Floats  # The statistic, its degrees of freedom and the p-value.

    @property
    def projection(self) -> Floats:
        """The matrix that maps centred columns to component scores."""
        return self.loadings * compute_reciprocal(self.spread)


def compute_principal_components(
    sums: SecureSum, rows: SiteRows, variance: float
) -> tuple[Components, Floats]:
    """Return the fewest components that explain the fraction `variance`, and this site's scores.

    Centres `rows.columns` in place. Opens: the pooled count, means, variances and correlations.
    """
    x = rows.columns
    moments = centre_columns(sums, x, rows.terms, x)
    varying = np.flatnonzero(moments.spread)
    if not len(varying):
        raise InputError("principal components need a column that is not constant")
    correlations = compute_pooled_correlation(sums, x, moments.spread, moments.row_count)
    matrix = correlations[np.ix_(varying, varying)]
    ascending, columns = np.linalg.eigh(matrix)
    eigenpairs = sums.broadcast_floats(np.c_[ascending, columns.T][::-1], Disclosure.CORRELATIONS)
    values = np.where(eigenpairs[:, 0] > _SINGULAR * eigenpairs[0, 0], eigenpairs[:, 0], 0)
    vectors = eigenpairs[:, 1:]
    count = int(np.searchsorted(np.cumsum(values) / values.sum(), variance - 1e-12)) + 1
    loadings = np.zeros((count, len(x)))
    loadings[:, varying] = vectors[:count]
    loadings *= np.sign(loadings[np.arange(count), np.abs(loadings).argmax(axis=1)])[:, None]
    kmo = _compute_kmo(matrix, (vectors.T / values) @ vectors) if values.all() else math.nan
    bartlett = _run_bartlett_test(values, moments.row_count)
    components = Components(
        moments.row_count, moments.mean, moments.spread, values, loadings, kmo, bartlett
    )
    return components, components.projection @ x


def _compute_kmo(matrix: Floats, inverse: Floats) -> float:
    """Return the Kaiser-Meyer-Olkin measure: squared correlations against squared partial ones."""
    off_diagonal, root = ~np.eye(len(matrix), dtype=bool), np.sqrt(np.diag(inverse))
    marginal = np.sum(matrix[off_diagonal] ** 2)
    partial = np.sum((inverse / root / root[:, None])[off_diagonal] ** 2)
    return float(marginal / (marginal + partial)) if marginal else math.nan


def _run_bartlett_test(eigenvalues: Floats, row_count: int) -> Floats:
    """Return the statistic, df and p-value of the test that no two columns are correlated."""
    p = len(eigenvalues)
    log_determinant = np.log(eigenvalues).sum() if eigenvalues.all() else -math.inf
    statistic, df = -max(row_count - 1 - (2 * p + 5) / 6, 1) * log_determinant, p * (p - 1) / 2
    return np.array([statistic, df, chdtrc(df, statistic) if df else math.nan])
