"""The classifiers' log-odds, written once for NumPy, which predicts, and JAX, which trains."""

import math
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc.ring import Floats, Shape

NEIGHBOUR_COUNT = 6  # Of a column, itself included.
_CHANNELS, _ORDERS, _HIDDEN = 4, 3, 16


@dataclass(frozen=True)
class Network:
    """A classifier's architecture. `neighbours` has a row per column, empty except for "sacnn"."""

    kind: str
    neighbours: NDArray[np.intp] = field(repr=False)

    @property
    def layout(self) -> list[tuple[Shape, float]]:
        """The shape and initial standard deviation of each weight array after the bias."""
        d, c = len(self.neighbours), _CHANNELS
        if self.kind == "logistic":
            return [((d,), 0)]
        if self.kind == "dense":
            return [((d, _HIDDEN), d**-0.5), ((_HIDDEN,), 0.1), ((_HIDDEN,), _HIDDEN**-0.5)]
        convolution = [((c, c), 1 / c), ((_ORDERS, c), NEIGHBOUR_COUNT**-0.5)]
        return [((c, d), 0.5), ((c, d), 0.5), *convolution, ((c, d), (c * d) ** -0.5)]

    def initialize_weights(self, rng: np.random.Generator) -> Floats:
        parts = [rng.normal(0, std, math.prod(shape)) for shape, std in self.layout]
        return np.concatenate([[0], *parts])

    def compute_log_odds(self, xp: ModuleType, weights: Any, x: Any) -> Any:
        """Evaluate on standardised `x`, (columns, rows), with the array library `xp`."""
        parts, start = [], 1
        for shape, _ in self.layout:
            parts.append(weights[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        if self.kind == "logistic":
            return weights[0] + parts[0] @ x
        if self.kind == "dense":
            return weights[0] + parts[2] @ xp.tanh(parts[0].T @ x + parts[1][:, None])
        slope, intercept, metric, filters, readout = parts
        nodes = slope[..., None] * x + intercept[..., None]
        mixed = apply_convolution(xp, nodes, self.neighbours, metric, filters)
        return weights[0] + xp.einsum("ci,cir->r", readout, xp.tanh(mixed))


def apply_convolution(
    xp: ModuleType, nodes: Any, neighbours: NDArray[np.intp], metric: Any, filters: Any
) -> Any:
    """The structure-aware convolution (Chang et al., NeurIPS 2018), with a filter per channel.

    y_i = sum over neighbours j and orders k of v_k T_k(r_ji) x_j, where r_ji = tanh(x_j' M x_i).
    `nodes` is (channels, columns, rows), and `filters` is (orders, channels). The short sums are
    loops, which XLA fuses: as contractions they take three times as long.
    """
    transformed: Any = sum(metric[:, c, None, None] * nodes[c] for c in range(len(nodes)))
    v, total = filters[..., None, None], 0
    for j in neighbours.T:
        neighbour = nodes[:, j]
        r = xp.tanh(sum(neighbour[c] * transformed[c] for c in range(len(nodes))))
        previous, current, gain = 1, r, v[0] + v[1] * r
        for order in range(2, len(filters)):
            previous, current = current, 2 * r * current - previous
            gain = gain + v[order] * current
        total = total + gain * neighbour
    return total
