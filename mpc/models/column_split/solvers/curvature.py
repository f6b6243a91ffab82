"""A convergence test for models with too many columns to compute a Hessian.

A small gradient proves nothing along a direction in which two parties' columns nearly cancel.
Conjugate gradients find such directions from Hessian-vector products.
"""

from functools import partial

from mpc.lanes import ChunkContext, PartitionedVector
from mpc.models.column_split.solvers.objective import Objective
from mpc.models.column_split.solvers.solution import Iterate
from mpc.precision import LINEAR_BITS, ROW_BITS
from mpc.protocols.design_matrix.base import DesignBlock
from mpc.protocols.fixed_point import SharedFixedPoint, check_nonnegative, stack
from mpc.protocols.magnitude import Magnitude, compute_reciprocal
from mpc.protocols.multiply import MaskedOperand, multiply_shares
from mpc.protocols.reveal import reveal_decisions
from mpc.protocols.solve import ALIAS_LIMIT
from mpc.protocols.truncate import truncate_shares
from mpc.shared import Shared

_MAX_PRODUCTS = 80
_HEADROOM_BITS = 6  # The gradient is scaled up by these bits to keep its residual precise.
_MIN_CURVATURE = 2.0**-34


def check_convergence_by_cg(objective: Objective, iterate: Iterate, tolerance: float) -> bool:
    """Return whether the decrement g' H^-1 g is below `tolerance` times the dispersion.

    Each step accounts for part of the decrement. It stops when the residual of g would be within
    `tolerance` even along a direction of curvature ALIAS_LIMIT. Opens only whether to continue.
    """
    session, design, rows = objective.session, objective.design, objective.sample.rows
    preconditioner = objective.initial_inverse.matrix
    weights = objective.get_hessian_weights(iterate, fisher=True)
    weights = objective.matrix.lanes.cache_vector(weights, rows)
    dispersion = iterate.dispersion.ldexp(objective.shift)
    scale = _estimate_inverse_sqrt(dispersion).ldexp(_HEADROOM_BITS)
    limit = dispersion * scale * scale * tolerance
    residual, budget = iterate.score * scale, limit
    direction = preconditioner * residual
    for _ in range(_MAX_PRODUCTS):
        mean_square = (design.second_moment * direction).dot(direction) * len(design.owners)
        direction = direction * _estimate_inverse_sqrt(mean_square * 4)
        direction, hessian_product = _multiply_hessian(objective, weights, direction)
        products = stack([hessian_product, residual]).dot(direction)
        curvature, slope = products[:1], products[1:]
        inverse = compute_reciprocal(curvature)
        step_size = slope * inverse
        residual, budget = residual - hessian_product * step_size, budget - slope * step_size
        steepest = preconditioner * residual
        residual_margin = limit * ALIAS_LIMIT - steepest.dot(residual)
        within_budget, done = reveal_decisions(
            session, check_nonnegative([budget, curvature - _MIN_CURVATURE], [residual_margin])
        )
        if done or not within_budget:
            return within_budget
        direction = steepest - direction * (steepest.dot(hessian_product) * inverse)
    return False


def _estimate_inverse_sqrt(x: SharedFixedPoint) -> SharedFixedPoint:
    """Return a power of two near x^-1/2."""
    return Magnitude(x).evaluate_function(lambda e: 2.0 ** -(e // 2))


def _multiply_hessian(
    objective: Objective, weights: PartitionedVector, vector: SharedFixedPoint
) -> tuple[SharedFixedPoint, SharedFixedPoint]:
    """Return v = `vector` rounded, and H v 2^-shift. Requires |X v| to be about 1 or less."""
    matrix, weight_bits = objective.matrix, objective.secure_loss.weight_bits
    (multiple,), vector = matrix.mask_multiples(vector, [1.0])
    weighted = partial(_compute_weighted_product, matrix.block, multiple, weights, weight_bits)
    product = matrix.compute_score(weighted, objective.sample.rows).ldexp(-objective.shift)
    if objective.penalty is not None:
        product = product + objective.penalty.multiply_hessian(vector)
    return vector, product


def _compute_weighted_product(
    block: DesignBlock,
    vector: MaskedOperand,
    weights: PartitionedVector,
    bits: int,
    chunk: ChunkContext,
) -> Shared:
    session = chunk.session
    linear = truncate_shares(session, block.multiply_vector(chunk, vector), LINEAR_BITS - ROW_BITS)
    product = multiply_shares(session, weights(chunk), linear)
    return truncate_shares(session, product, ROW_BITS + bits)
