"""The expectile loss, which a site evaluates in plaintext."""

import numpy as np
from numpy.typing import NDArray

from mpc.models.spec.distributions.gaussian import Gaussian
from mpc.models.spec.response import Response
from mpc.ring import Floats


class AsymmetricSquares(Gaussian):
    """Asymmetric least squares, scaled so that `tau` = 1/2 is the Gaussian family.

    A row within `tie_tolerance` of the fit counts as below it, so rounding cannot change its side.
    """

    def __init__(self, tau: float, tie_tolerance: float = 0.0) -> None:
        super().__init__()
        self.tau, self.tie_tolerance, self.is_least_squares = tau, tie_tolerance, tau == 0.5

    def find_rows_above(self, rows: Response, linear: Floats) -> NDArray[np.bool_]:
        return rows.y - rows.offset - linear > self.tie_tolerance

    def _compute_weights(self, response: Response, error: Floats) -> Floats:
        factors: Floats = np.array([2 - 2 * self.tau, 2 * self.tau])
        return response.weights * factors.take(error > self.tie_tolerance)
