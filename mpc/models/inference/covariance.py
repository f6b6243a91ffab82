"""Model-based and sandwich covariances of the terms, from a shared inverse Hessian."""

from mpc.protocols.fixed_point import SharedFixedPoint

VARIANCE_TOLERANCE = 1e-3  # A term is flagged if rounding may change its variance by this fraction.


class TermCovariance:
    """The covariance of T beta, for T = `to_terms` and the inverse Hessian V. `rows` is T V."""

    def __init__(self, to_terms: SharedFixedPoint, inverse: SharedFixedPoint) -> None:
        self._to_terms, self.rows = to_terms, to_terms @ inverse

    def compute_matrix(self) -> SharedFixedPoint:
        """Return the model-based covariance T V T'."""
        return self.rows @ self._to_terms.T

    def compute_variances(self, meat: SharedFixedPoint | None = None) -> SharedFixedPoint:
        """Return the diagonal of T V T', or of the sandwich T V M V T' for M = `meat`."""
        return self.rows.dot(self._to_terms) if meat is None else (self.rows @ meat).dot(self.rows)
