"""SciPy's L-BFGS on securely summed gradients, for models far too wide for a Hessian on shares.

Every total is opened to the sites, and a sequence of them can reveal a row. The first site runs the
optimiser and broadcasts each point, so sites whose arithmetic differs cannot diverge.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats

LossFunction = Callable[[Floats], tuple[float, Floats]]  # A loss and its gradient.

_GRID = 2.0**-36  # Terms are rounded to this, so that a vanishing one does not widen the ring.
_GRADIENT_TOLERANCE = 1e-4  # On the largest entry.
_LOSS_TOLERANCE = 1e-12  # On the relative decrease.
_RUNNING = -1
_STOPS = list(Stop)


def minimize_pooled_loss(
    sums: SecureSum, local_loss: LossFunction, penalty: LossFunction, start: Floats, max_steps: int
) -> tuple[Floats, Stop]:
    """Minimise `penalty` plus the sum of every site's `local_loss`, in at most `max_steps`."""

    def broadcast_point(state: int, point: Floats) -> tuple[int, Floats]:
        received = sums.broadcast_floats(np.r_[state, point.ravel()], Disclosure.GRADIENTS)
        return int(received[0]), received[1:].reshape(start.shape)

    def sum_terms(point: Floats) -> Floats:
        sums.session.progress.iteration += 1
        loss, gradient = local_loss(point)
        terms = np.r_[loss, gradient.ravel()]
        if not np.isfinite(terms).all():
            raise InputError("the training diverged: raise l2")
        return sums.sum_floats(np.rint(terms / _GRID), Disclosure.GRADIENTS) * _GRID

    def evaluate_objective(flat: Floats) -> tuple[float, Floats]:
        _, point = broadcast_point(_RUNNING, flat)
        totals, (loss, gradient) = sum_terms(point), penalty(point)
        return totals[0] + loss, totals[1:] + gradient.ravel()

    if sums.is_leader:
        limits = {"maxiter": max_steps, "maxfun": 2 * max_steps + 20}
        options: Any = limits | {"gtol": _GRADIENT_TOLERANCE, "ftol": _LOSS_TOLERANCE}
        result = minimize(
            evaluate_objective, start.ravel(), jac=True, method="L-BFGS-B", options=options
        )
        stop = (Stop.CONVERGED, Stop.LIMIT, Stop.PRECISION)[result.status]
        return broadcast_point(_STOPS.index(stop), result.x)[1], stop
    while True:
        state, point = broadcast_point(_RUNNING, start)
        if state != _RUNNING:
            return point, _STOPS[state]
        sum_terms(point)


def create_ridge_penalty(strength: Floats) -> LossFunction:
    """Return the loss sum(strength * point^2) / 2 with its gradient."""
    return lambda point: (float(np.vdot(point, strength * point)) / 2, strength * point)
