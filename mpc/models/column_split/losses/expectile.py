"""Asymmetric least squares: the Gaussian family, with a weight that follows the residual's sign."""

from dataclasses import dataclass, replace

import numpy as np

from mpc.lanes import ChunkContext, PartitionedVector
from mpc.models.column_split.data.row_mask import RowMask
from mpc.models.column_split.losses.gaussian import GaussianLoss, SquaredLoss
from mpc.models.column_split.losses.row_terms import SharedTuple
from mpc.models.spec.response import Response
from mpc.precision import ROW_BITS
from mpc.protocols.compare import compare_less_than, convert_bits
from mpc.protocols.multiply import multiply_shares
from mpc.ring import Z64, encode_fixed
from mpc.shared import Shared

_DIGIT_COUNT = 11  # 4-bit digits that hold a signed error below 2^17 with ROW_BITS.


@dataclass(frozen=True)
class _AsymmetricLoss(SquaredLoss):
    """A row's weight is `prior` above the fit, and `prior` + `weight_delta` below it."""

    weight_delta: PartitionedVector

    def _compute_state(self, chunk: ChunkContext, error: Shared) -> SharedTuple:
        session, aligned = chunk.session, error * 2 ** (64 - 4 * _DIGIT_COUNT)
        negative = compare_less_than(session, aligned, Z64.from_int(0), _DIGIT_COUNT)[0]
        is_below = convert_bits(session, negative, Z64)
        weight = self.prior(chunk) + multiply_shares(session, is_below, self.weight_delta(chunk))
        return weight, is_below


class ExpectileLoss(GaussianLoss):
    """The weight is w tau above the fit and w (1 - tau) below. A state is (weight, is_below)."""

    constant_weight = False

    def __init__(
        self, row_mask: RowMask, response: Response, null_intercept: float, tau: float
    ) -> None:
        super().__init__(row_mask, response, null_intercept)
        null_terms = self.null_terms
        upper = encode_fixed(null_terms.prior * tau, ROW_BITS)
        lower = encode_fixed(null_terms.prior * (1 - tau), ROW_BITS)
        self.row_loss = _AsymmetricLoss(self._y, *map(self.scatter_masked, (upper, lower - upper)))
        asymmetry = np.where(null_terms.residual < 0, 1 - tau, tau)
        # The deviance counts each side twice, so that tau = 1/2 is the Gaussian family.
        self.null_terms = replace(
            null_terms,
            weight_exponent=null_terms.weight_exponent - 1,
            residual=null_terms.residual * asymmetry,
            loss=null_terms.loss * asymmetry,
            prior=null_terms.prior / 2,
            information=null_terms.prior * asymmetry,
        )
