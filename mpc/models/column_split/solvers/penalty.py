"""The L2 penalty's contributions to a loss, a score and a Hessian."""

from dataclasses import dataclass

from mpc.protocols.fixed_point import SharedFixedPoint, create_diagonal


@dataclass(frozen=True)
class L2Penalty:
    """`diagonal` is the penalty's Hessian times 2^-`shift`, like every Hessian of an objective."""

    diagonal: SharedFixedPoint
    shift: int

    def compute_gradient(self, beta: SharedFixedPoint) -> SharedFixedPoint:
        return (self.diagonal * beta).ldexp(self.shift)

    def evaluate_penalty(self, beta: SharedFixedPoint) -> tuple[SharedFixedPoint, SharedFixedPoint]:
        """Return the penalty's value and gradient at `beta`."""
        gradient = self.compute_gradient(beta)
        return gradient.dot(beta) * 0.5, gradient

    def compute_hessian(self) -> SharedFixedPoint:
        return create_diagonal(self.diagonal)

    def multiply_hessian(self, vector: SharedFixedPoint) -> SharedFixedPoint:
        return self.diagonal * vector
