"""Paverage, Psingle and OneShot, after Pan, Liu, Liu and Zhao, Statistics & Decision 2022(12).

A site minimises its own mean loss plus <d, b>, where d is the pooled gradient less its own, and
the solutions are averaged by the sites' weights. That assumes that every site's Hessian is like
the pooled one. These methods open exact gradient totals, from which a row can be reconstructed.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.linalg import norm

from mpc.disclosure import Disclosure
from mpc.models.row_split.expectile_loss import AsymmetricSquares
from mpc.models.row_split.site import Site
from mpc.models.row_split.task import RowFitTask
from mpc.ring import Floats

_ADMM_STEPS = 300
_ADMM_TOLERANCE = 1e-7  # Relative to the residuals' norm.
_LOSS_TOLERANCE = 1e-6  # The change in the pooled loss, divided by the dispersion.
_MAX_INCREASES = 3  # A method has diverged after this many consecutive rounds above its best loss,
_DIVERGENCE_RATIO = 1e6  # or at this multiple of that loss.


class AdmmSolver:
    """One site's solver for one tau, on X b + z = y. The per-row z and theta stay at the site."""

    def __init__(self, site: Site, inverse: Floats, tau: float) -> None:
        self._site, self._inverse, self._tau = site, inverse, tau
        weights = site.rows.weights
        self._weights = weights * len(weights) / (weights.sum() or 1)
        self._penalty = 2 * np.sqrt(tau * (1 - tau))  # The paper's n s.
        self._dual = np.zeros(len(weights))  # Its theta / s.

    def solve_subproblem(self, beta: Floats, d: Floats) -> Floats:
        """Solve from `beta`, which is unchanged in directions that the local rows do not span."""
        site, ns = self._site, self._penalty
        y = site.rows.y - site.rows.offset - site.compute_linear(beta)
        shrink = [ns / (2 * side * self._weights + ns) for side in (1 - self._tau, self._tau)]
        z, b, linear_term = y, np.zeros(len(beta)), d * len(y) / ns
        for _ in range(_ADMM_STEPS):
            b = self._inverse @ (site.x @ (self._dual - z + y) / site.scale - linear_term)
            error = y - site.compute_linear(b)
            v = error + self._dual
            previous, z = z, v * np.where(v >= 0, shrink[1], shrink[0])
            self._dual = v - z
            if max(float(norm(error - z)), float(norm(z - previous))) <= _ADMM_TOLERANCE * norm(z):
                break
        return beta + b


@dataclass
class ReferenceRun:
    """One tau's iterates, which every site sees. `best_beta` has the lowest pooled loss."""

    loss: AsymmetricSquares
    solver: AdmmSolver
    best_beta: Floats
    history: list[Floats] = field(default_factory=list)
    min_loss: float = np.inf
    increase_count: int = 0

    def record_loss(self, loss: float, row_count: int) -> bool:
        """Record the last iterate's pooled `loss`, and return whether to continue."""
        converged = abs(loss - self.min_loss) <= _LOSS_TOLERANCE * 2 * loss / row_count
        self.increase_count = 0 if loss < self.min_loss else self.increase_count + 1
        if not self.increase_count:
            self.best_beta, self.min_loss = self.history[-1], loss
        is_bounded = loss < _DIVERGENCE_RATIO * self.min_loss
        return not converged and self.increase_count < _MAX_INCREASES and is_bounded


def run_reference_method(site: Site, task: RowFitTask, initial_beta: Floats) -> list[ReferenceRun]:
    """Run `task.method`. Round 1 has d = 0, so it gives OneShot's or the leader's local fit."""
    sums, single = site.sums, task.method == "psingle"
    inverse = np.linalg.pinv(site.compute_gram() * site.row_count, rtol=1e-11, hermitian=True)
    runs = [
        ReferenceRun(AsymmetricSquares(tau), AdmmSolver(site, inverse, tau), initial_beta)
        for tau in task.settings.taus
    ]
    weight, pooled_weight = site.rows.weights.sum(), site.null.weight
    site_weight = float(sums.is_leader) if single else weight / pooled_weight
    disclosure = Disclosure.SITE_SOLUTION if single else Disclosure.GRADIENTS
    running = [(run, initial_beta, np.zeros(len(initial_beta))) for run in runs]
    for _ in range(1 if task.method == "oneshot" else task.max_rounds):
        sums.session.progress.iteration += 1
        solved = [
            run.solver.solve_subproblem(beta, d) * site_weight if site_weight else 0 * d
            for run, beta, d in running
        ]
        active, local = [run for run, _, _ in running], []
        for run, beta in zip(active, sums.sum_floats(solved, disclosure), strict=True):
            run.history.append(beta)
            run.best_beta = run.best_beta if len(run.history) > 1 else beta
            terms = site.compute_derivatives(run.loss, beta)
            local.append([terms.loss, *(site.x @ -terms.residual / site.scale)])
        if task.method == "oneshot":
            break
        totals = sums.sum_floats(local, Disclosure.GRADIENTS)
        corrections = totals[:, 1:] / pooled_weight - np.array(local)[:, 1:] / (weight or 1)
        running = [
            (run, run.history[-1], d)
            for run, loss, d in zip(active, totals[:, 0], corrections, strict=True)
            if run.record_loss(loss, site.row_count)
        ]
        if not running:
            break
    return runs
