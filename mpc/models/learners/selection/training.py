"""A network trained on securely summed gradients, which JAX computes at each site.

The gradients are in single precision, which halves the time, and are summed in double.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from mpc.models.learners.descent import create_ridge_penalty, minimize_pooled_loss
from mpc.models.learners.selection.networks import Network
from mpc.models.learners.selection.options import SelectionOptions
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.ring import Floats

BATCH_ROWS = 128  # One shape compiles once, and bounds the memory use.


def train_network(
    sums: SecureSum, options: SelectionOptions, network: Network, x: Floats, y: Floats
) -> tuple[Floats, Stop]:
    """Minimise the total log loss plus l2 / 2 times the squared weights. Opens: its gradients."""
    compiled = _compile_gradient(network.kind)
    padded = np.pad(np.vstack([x, y, np.ones(len(y))]), ((0, 0), (0, -len(y) % BATCH_ROWS)))
    starts = range(0, len(y), BATCH_ROWS)
    chunks = [padded[:, k : k + BATCH_ROWS].astype(np.float32) for k in starts]

    def compute_local_loss(weights: Floats) -> tuple[float, Floats]:
        loss, gradient = 0.0, np.zeros(len(weights))
        for chunk in chunks:
            value, chunk_gradient = compiled(weights.astype(np.float32), network.neighbours, chunk)
            loss, gradient = loss + float(value), gradient + np.asarray(chunk_gradient)
        return loss, gradient

    start = network.initialize_weights(np.random.default_rng(options.seed))
    penalty = create_ridge_penalty(options.l2 * (np.arange(len(start)) > 0))
    return minimize_pooled_loss(sums, compute_local_loss, penalty, start, options.steps)


@lru_cache
def _compile_gradient(kind: str) -> Callable[..., Any]:
    import jax  # Slow to import, and most jobs never need it.
    import jax.numpy as jnp

    def compute_loss(weights: Any, neighbours: Any, chunk: Any) -> Any:
        """Sum the log loss. The last rows of `chunk` are the labels and the non-padding mask."""
        t = Network(kind, neighbours).compute_log_odds(jnp, weights, chunk[:-2])
        return chunk[-1] @ (jnp.logaddexp(0, t) - chunk[-2] * t)

    return jax.jit(jax.value_and_grad(compute_loss))
