"""Preconditioned mini-batch SGD with variance reduction (SVRG: Johnson and Zhang, NIPS 2013).

Each epoch ends with a full pass that checks the loss. That pass also stores every row's residual,
so a batch estimates only the change in the score since then. The noise therefore vanishes at the
optimum, without averaging or learning-rate decay.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from mpc.lanes import ChunkContext, PartitionedVector
from mpc.models.column_split.losses.base import compute_residuals
from mpc.models.column_split.solvers.curvature import check_convergence_by_cg
from mpc.models.column_split.solvers.irls import IrlsSolver
from mpc.models.column_split.solvers.objective import Objective, apply_preconditioner
from mpc.models.column_split.solvers.solution import Iterate, Solution, SolverStep
from mpc.models.spec.settings import Settings
from mpc.models.spec.stop import Stop
from mpc.protocols.fixed_point import SharedFixedPoint, check_nonnegative
from mpc.protocols.reveal import reveal_decisions
from mpc.shared import Shared

_DEFAULT_BATCH_COUNT = 32
_MIN_BATCH_SIZE = 256
_DEFAULT_EPOCHS = 50

# Tolerances (decrement / dispersion, change in X beta). The first ends the epochs early. An exact
# Hessian must then confirm the second, which puts each coefficient within 0.32 standard errors.
_STOP_TOLERANCES = 1e-4, 0.01
_CONFIRM_TOLERANCES = 0.1, 0.25
_DECREMENT_TOLERANCE = 0.01


def run_sgd(
    objective: Objective, iterate: Iterate, settings: Settings, holdout: Objective | None
) -> Solution:
    """Run SGD from `iterate`. With `holdout`, stop after the last epoch that lowers its loss."""
    session, inverse = objective.session, objective.initial_inverse.matrix
    if settings.warm_start_steps:
        warm_solver = IrlsSolver(objective, iterate)
        for _ in range(settings.warm_start_steps):
            if (solution := warm_solver.run_iteration()) is not None:
                return solution
        iterate = warm_solver.iterate
        inverse = _refresh_inverse(objective, warm_solver.iterate, inverse)
    row_count, rng = objective.sample.rows.stop, np.random.default_rng(settings.seed)
    batch_size = settings.batch_size or max(_MIN_BATCH_SIZE, -(-row_count // _DEFAULT_BATCH_COUNT))
    batch_count = -(-row_count // batch_size)
    bounds = (row_count * k // batch_count for k in range(batch_count + 1))
    batches = [slice(start, stop) for start, stop in pairwise(bounds)]
    default_rate = min(1, (2 if settings.needs_hessian else 8) / batch_count)
    initial_rate = settings.learning_rate or default_rate
    damping, last_decrement = 1.0, objective.compute_step(iterate, inverse).decrement
    holdout_iterate = holdout.evaluate_objective(iterate.beta) if holdout else None
    for epoch in range(1, (settings.epochs or _DEFAULT_EPOCHS) + 1):
        rate = damping * initial_rate / (1 + (settings.decay or 0) * (epoch - 1))
        shuffled = [batches[k] for k in rng.permutation(batch_count)]
        beta = _run_epoch(objective, iterate, inverse * rate, shuffled)
        trial = objective.evaluate_objective(beta)
        accepted, separated = objective.check_step(iterate, trial)
        if not accepted:
            damping /= 4
            continue
        if holdout and holdout_iterate:
            previous, holdout_iterate = holdout_iterate, holdout.evaluate_objective(trial.beta)
            margins = [previous.loss - holdout_iterate.loss]
            margins += holdout.compute_range_margins(holdout_iterate)
            if not reveal_decisions(session, check_nonnegative(margins))[0]:
                fisher = None
                if settings.needs_hessian:
                    fisher = objective.invert_hessian(iterate, fisher=True)
                return Solution(Stop.EARLY, epoch, iterate, fisher)
        iterate, damping = trial, min(1.0, damping * 1.5)
        if separated:
            return Solution(Stop.SEPARATION, epoch, iterate, None)
        step = objective.compute_step(iterate, inverse)
        margins = _compute_margins(objective, iterate, step, _STOP_TOLERANCES)
        progress = [last_decrement - step.decrement * 4]
        converged, fast = reveal_decisions(session, check_nonnegative(margins, progress))
        if converged and not settings.needs_hessian:
            confirmed = check_convergence_by_cg(objective, iterate, _CONFIRM_TOLERANCES[0])
            return Solution(Stop.CONVERGED if confirmed else Stop.UNCONFIRMED, epoch, iterate, None)
        if converged:
            solution = _confirm_convergence(objective, iterate, epoch)
            if solution.stop is not Stop.LIMIT:
                return solution
        if settings.needs_hessian and (converged or not fast):
            inverse = _refresh_inverse(objective, iterate, inverse)
            step = objective.compute_step(iterate, inverse)
            margins = objective.compute_decrement_margins(iterate, step, _DECREMENT_TOLERANCE)
            strict = margins + objective.compute_step_margins(step, _CONFIRM_TOLERANCES[1])
            stationary, small_step = reveal_decisions(session, check_nonnegative(margins, strict))
            if stationary and not small_step:  # Possible separation, which IRLS can diagnose.
                solution = IrlsSolver(objective, iterate, inverse).run_solver()
                return replace(solution, iterations=epoch)
        last_decrement = step.decrement
    if settings.needs_hessian:
        return _confirm_convergence(objective, iterate, epoch)
    return Solution(Stop.LIMIT, epoch, iterate, None)


def _run_epoch(
    objective: Objective, anchor: Iterate, gain: SharedFixedPoint, batches: list[slice]
) -> SharedFixedPoint:
    """Return beta after one step per batch, of `gain` times its estimate of the mean score."""
    beta = anchor.beta
    for batch in batches:
        score = anchor.score + _compute_score_delta(objective, anchor, beta, batch) * len(batches)
        if objective.penalty is not None:
            score -= objective.penalty.compute_gradient(beta - anchor.beta)
        beta += apply_preconditioner(gain, score.ldexp(-objective.shift))
    return beta


def _compute_score_delta(
    objective: Objective, anchor: Iterate, beta: SharedFixedPoint, batch: slice
) -> SharedFixedPoint:
    matrix, secure_loss = objective.matrix, objective.secure_loss
    current = compute_residuals(matrix, secure_loss.row_loss, beta, secure_loss.multipliers)
    return matrix.compute_score(partial(_subtract_residuals, anchor.residual, current), batch)


def _subtract_residuals(
    previous: PartitionedVector, current: PartitionedVector, chunk: ChunkContext
) -> Shared:
    return current(chunk) - previous(chunk)


def _compute_margins(
    objective: Objective, iterate: Iterate, step: SolverStep, tolerances: tuple[float, float]
) -> list[SharedFixedPoint]:
    margins = objective.compute_decrement_margins(iterate, step, tolerances[0])
    return margins + objective.compute_step_margins(step, tolerances[1])


def _refresh_inverse(
    objective: Objective, iterate: Iterate, fallback: SharedFixedPoint
) -> SharedFixedPoint:
    inverse = objective.invert_hessian(iterate, fisher=False)
    return fallback if inverse is None else inverse.matrix


def _confirm_convergence(objective: Objective, iterate: Iterate, epochs: int) -> Solution:
    fisher = objective.invert_hessian(iterate, fisher=True)
    if fisher is None:
        return Solution(Stop.PRECISION, epochs, iterate, None)
    step = objective.compute_step(iterate, fisher.matrix)
    margins = _compute_margins(objective, iterate, step, _CONFIRM_TOLERANCES)
    (confirmed,) = reveal_decisions(objective.session, check_nonnegative(margins))
    return Solution(Stop.CONVERGED if confirmed else Stop.LIMIT, epochs, iterate, fisher)
