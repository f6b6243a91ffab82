"""Inverses and ranks of secret symmetric matrices."""

from collections.abc import Callable, Sequence

import numpy as np

from mpc.disclosure import Disclosure
from mpc.protocols.fixed_point import (
    FRACTION_BITS,
    SharedFixedPoint,
    check_nonnegative,
    concatenate,
    create_diagonal,
)
from mpc.protocols.magnitude import Magnitude, divide_shares
from mpc.protocols.multiply import ProductTerm, compute_product, mask_shares
from mpc.protocols.reveal import reveal_bits, reveal_decisions
from mpc.ring import MATMUL, Floats
from mpc.scheduler import ProtocolCoroutine
from mpc.shared import Shared

# Rounding X to 20 bits raises a zero eigenvalue of X'X / n to about 2^-42.
ALIAS_LIMIT = 2.0**-36
_INVERSE_LIMIT = 2.0**35
_RESIDUAL_LIMIT = 2.0**-18
_MAX_EIGENVALUE = 1.8  # Upper bound on the initial eigenvalues of M V.
_EIGENVALUE_FLOOR = 0.25  # Assumed smallest eigenvalue, unless a larger lower bound is known.
_SCHEDULE = [5, 3, 3] + [4] * 17  # Steps before each check.
_FEW_PRODUCTS_SCHEDULE = [3, 2] + [3] * 24
_LEAF_SIZE = 64


ConvergenceCheck = Callable[[SharedFixedPoint, Sequence[Sequence[SharedFixedPoint]]], list[bool]]


def check_convergence(
    candidate: SharedFixedPoint, groups: Sequence[Sequence[SharedFixedPoint]]
) -> list[bool]:
    return reveal_decisions(candidate.session, check_nonnegative(*groups))


def invert_spd(
    matrix: SharedFixedPoint,
    guess: SharedFixedPoint,
    *,
    scaled: bool = False,
    approx_inverse: SharedFixedPoint | None = None,
    check: ConvergenceCheck = check_convergence,
) -> SharedFixedPoint | None:
    """Return the inverse of the positive definite `matrix`, or None if an entry exceeds 2^35.

    `guess` is a positive vector: the closer it is to proportional to the inverse's diagonal, the
    fewer the steps. If `scaled`, it approximates the reciprocal of `matrix`'s diagonal.
    `approx_inverse` is a positive definite start to try first, up to _LEAF_SIZE columns. Opens only
    whether to continue, through `check`, which may decide more in the same rounds: a candidate that
    passes all its groups is the result. The number of checks reveals the condition number's order
    of magnitude.
    """
    result = None
    if matrix.shape[0] > _LEAF_SIZE:
        estimate = _invert_blockwise(matrix, guess, scaled)
        if estimate is None:
            return None
        residual = np.eye(matrix.shape[0]) - matrix @ estimate
        result = _run_newton_schulz(matrix, estimate, [0, 1, 2], check, residual)
    elif approx_inverse is not None:
        result = _invert_from_guess(matrix, approx_inverse, check)
    if result is None:
        result = _invert_from_guess(matrix, _compute_initial_guess(matrix, guess, scaled), check)
    return result


def refine_inverse(
    matrix: SharedFixedPoint, approx_inverse: SharedFixedPoint
) -> SharedFixedPoint | None:
    """As `invert_spd`, but faster if `approx_inverse` inverts a matrix within a factor of two."""
    if matrix.shape[0] <= 2 * _LEAF_SIZE:  # Above that, block inversion is cheaper than two steps.
        schedule = [3, 2, 2, 2]
        result = _run_newton_schulz(matrix, approx_inverse, schedule, check_convergence, warm=True)
        if result is not None:
            return result
    return invert_spd(matrix, approx_inverse.rearrange_elements(np.diagonal))


def _invert_blockwise(
    matrix: SharedFixedPoint, guess: SharedFixedPoint, scaled: bool
) -> SharedFixedPoint | None:
    """Invert by Schur complements: cheaper than one full product, but rounding accumulates."""
    half = matrix.shape[0] // 2
    if matrix.shape[0] <= _LEAF_SIZE:
        result = invert_spd(matrix, guess, scaled=scaled)
        return None if result is None else _run_newton_steps(matrix, result, 1)[0]
    first = _invert_blockwise(matrix[:half, :half], guess[:half], scaled)
    if first is None:
        return None
    solved = first @ matrix[:half, half:]
    schur = matrix[half:, half:] - matrix[half:, :half] @ solved
    second = _invert_blockwise(schur, guess[half:], scaled=False)
    if second is None:
        return None
    corner = -(solved @ second)
    left = concatenate([first - corner @ solved.T, corner.T])
    return concatenate([left.T, concatenate([corner, second]).T])


def _compute_initial_guess(
    matrix: SharedFixedPoint, guess: SharedFixedPoint, scaled: bool
) -> SharedFixedPoint:
    """Return the diagonal of a V for which the mean eigenvalue of M V is within 0.1 of 1."""
    if not scaled:
        trace = Magnitude(matrix.rearrange_elements(np.diagonal).dot(guess), subdivisions=4)
        guess *= trace.evaluate_function(lambda e: matrix.shape[0] * np.exp2(1 / 8 - e))
    return guess


def _invert_from_guess(
    matrix: SharedFixedPoint, guess: SharedFixedPoint, check: ConvergenceCheck
) -> SharedFixedPoint | None:
    """Scale a positive definite `guess` V so that all eigenvalues of M V are below 2, and iterate.

    They lie within sqrt(trace((M V - I)^2)) of 1, and that trace must be below 2^38. A vector
    `guess` represents a diagonal matrix, whose first step is cheaper.
    """
    size, is_diagonal = matrix.shape[0], len(guess.shape) == 1

    def compute_scale(e: Floats) -> Floats:
        radius = np.exp2(e / 2)
        midpoint = (1 + radius + np.maximum(1 - radius, _EIGENVALUE_FLOOR)) / 2
        divisor: Floats = np.maximum(midpoint, (1 + radius) / _MAX_EIGENVALUE)
        return 1 / divisor

    mapped = matrix * guess if is_diagonal else matrix @ guess
    deviation = mapped - np.eye(size)
    trace = deviation.rearrange_elements(np.ravel).dot(deviation.T.rearrange_elements(np.ravel))
    factor = Magnitude(trace, subdivisions=2).evaluate_function(compute_scale)
    guess, residual = guess * factor, np.eye(size) - mapped * factor
    prefers_fewer_products = matrix.session.provider.prefers_fewer_products
    first, *rest = _FEW_PRODUCTS_SCHEDULE if prefers_fewer_products else _SCHEDULE
    if is_diagonal:
        guess, residual = create_diagonal(guess) + residual * guess[:, None], residual @ residual
    return _run_newton_schulz(matrix, guess, [first - is_diagonal, *rest], check, residual)


def _run_newton_schulz(
    matrix: SharedFixedPoint,
    result: SharedFixedPoint,
    schedule: list[int],
    check: ConvergenceCheck,
    first_residual: SharedFixedPoint | None = None,
    *,
    warm: bool = False,
) -> SharedFixedPoint | None:
    """After each step count in `schedule`, open whether the iteration has converged or diverged.

    A count of 0 checks `first_residual`. A `warm` start has a fallback, so it aborts sooner.
    """
    for step_count in schedule:
        if step_count or first_residual is None:
            result, residual = _run_newton_steps(matrix, result, step_count, first_residual)
            first_residual, limit = None, _RESIDUAL_LIMIT
        else:  # No step will square the residual, so it must meet the squared limit.
            residual, limit = first_residual, _RESIDUAL_LIMIT**2
        error = residual.rearrange_elements(np.ravel).dot(residual.rearrange_elements(np.ravel))
        diagonal = result.rearrange_elements(np.diagonal)
        bounds = [diagonal, _INVERSE_LIMIT - diagonal]
        if warm:
            bounds = [diagonal.sum(), _INVERSE_LIMIT - diagonal.sum(), matrix.shape[0] - error]
        converged, bounded = check(result, [[error, limit - error], bounds])
        if converged or not bounded:
            return result if bounded else None
    return None


def _run_newton_steps(
    matrix: SharedFixedPoint,
    result: SharedFixedPoint,
    step_count: int,
    residual: SharedFixedPoint | None = None,
) -> tuple[SharedFixedPoint, SharedFixedPoint]:
    """Return V after `step_count` updates V + V R, and the last update's residual R = I - M V.

    Between the first and last steps, R is squared in the same two rounds as V, not recomputed. The
    last R is recomputed, so it verifies V and removes the earlier steps' rounding errors.
    """
    session, size = matrix.session, matrix.shape[0]

    def multiply_by_residual(stacked: Shared) -> ProtocolCoroutine[Shared]:
        (left,) = yield from mask_shares.coroutine(session, stacked)
        right = left[size:]
        terms = ProductTerm(0, left, right), ProductTerm(1, left, right)
        return compute_product(session, MATMUL, stacked.shape, *terms)

    if residual is None:
        residual = np.eye(size) - matrix @ result
    for _ in range(step_count - 2):
        products = concatenate([result, residual]).map_shares(multiply_by_residual)
        stacked = products.ldexp(-FRACTION_BITS)
        result, residual = result + stacked[:size], stacked[size:]
    if step_count > 1:
        result += result @ residual
        residual = np.eye(size) - matrix @ result
    return result + result @ residual, residual


def find_aliased_columns(gram: SharedFixedPoint) -> list[int]:
    """Return the indices of the columns that depend on earlier ones, in order, as R finds them.

    Runs elimination on gram - ALIAS_LIMIT I. A pivot is negative when its column brings an
    eigenvalue below the limit, however the earlier columns that it depends on are scaled.
    Opens: one flag per column. About 20 rounds per column, so call it only if `invert_spd` fails.
    """
    session, size = gram.session, gram.shape[0]
    schur, aliased = gram - ALIAS_LIMIT * np.eye(size), []
    for column in range(size):
        pivot, row, schur = schur[0, :1], schur[0, 1:], schur[1:, 1:]
        is_negative = pivot.compute_sign_bits()
        if reveal_bits(session, is_negative, Disclosure.ALIASED, session.roles.computing_roles)[0]:
            aliased.append(column)
        elif column < size - 1:
            schur -= divide_shares(row, pivot, 4)[:, None] * row
    return aliased
