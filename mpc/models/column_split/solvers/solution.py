"""Data types exchanged between an Objective and its solvers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpc.lanes import PartitionedArrayRef, PartitionedVector
from mpc.models.column_split.losses.row_terms import SharedTuple
from mpc.models.inference.rank import RidgedInverse
from mpc.models.spec.stop import Stop
from mpc.protocols.fixed_point import SharedFixedPoint
from mpc.protocols.multiply import MaskedOperand
from mpc.scheduler import Deferred
from mpc.shared import Shared


@dataclass(frozen=True)
class Iterate:
    """The objective evaluated at `beta`. `loss` and `score` include the penalty."""

    beta: SharedFixedPoint
    loss: SharedFixedPoint
    score: SharedFixedPoint
    magnitude_bound: SharedFixedPoint  # One per row group.
    dispersion: SharedFixedPoint  # Known or approximate: it only scales the solvers' tolerances.
    residual: PartitionedVector
    states: PartitionedArrayRef[SharedTuple] | None  # None at beta = 0, which needs no pass.
    squares: SharedFixedPoint | None = None  # Set only by a precise pass.


class BetaProposal(NamedTuple):
    """`beta` rounded and masked for a pass. It costs no extra round if a decision follows."""

    multiples: Deferred[list[MaskedOperand]]
    beta: SharedFixedPoint


@dataclass(frozen=True)
class SolverStep:
    """A step `delta` = H^-1 score for some H, with its `decrement` score . delta."""

    delta: SharedFixedPoint
    decrement: SharedFixedPoint
    linear_deltas: SharedFixedPoint  # Approximate maximum change in X beta per entry of `delta`.


Margins = Sequence[SharedFixedPoint]  # A group of margins holds if no element is negative.


class NewtonResult(NamedTuple):
    """An exact inverse Hessian, its Newton step, and whether each group of margins holds."""

    inverse: RidgedInverse
    step: SolverStep
    outcomes: list[bool]


@dataclass(frozen=True)
class Solution:
    stop: Stop
    iterations: int
    iterate: Iterate
    inverse: RidgedInverse | None  # The inverse Fisher information at `iterate`.
    last_step: SolverStep | None = None  # Not yet applied to `iterate`.
    separated: Shared | None = None  # A secret bit per term.
