"""Rank deficiency: aliased columns of a Gram matrix, and ridges for a singular Hessian."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.protocols.fixed_point import SharedFixedPoint
from mpc.protocols.reveal import broadcast_integers
from mpc.protocols.solve import find_aliased_columns
from mpc.session import Session


class RidgedInverse(NamedTuple):
    """`matrix` is the inverse of a Hessian plus `ridge` times the identity."""

    matrix: SharedFixedPoint
    ridge: float


def invert_with_ridge(
    hessian: SharedFixedPoint,
    ridges: Iterable[float],
    invert: Callable[[SharedFixedPoint, float], SharedFixedPoint | None],
) -> RidgedInverse | None:
    """Return the first `invert(hessian + ridge I, ridge)` over `ridges` that is not None."""
    for ridge in ridges:
        if (matrix := invert(hessian + ridge * np.eye(hessian.shape[0]), ridge)) is not None:
            return RidgedInverse(matrix, ridge)
    return None


def select_aliased_columns(gram: SharedFixedPoint, order: Sequence[int], subject: str) -> list[int]:
    """Return the columns in `order` that depend on earlier ones, after their inversion failed.

    Raises InputError about `subject` if there is none. Opens: one flag per column.
    """
    if aliased := find_aliased_columns(gram[np.ix_(order, order)]):
        return [order[index] for index in aliased]
    raise InputError(f"{subject} are too nearly collinear for the precision: drop one, or set l2")


def broadcast_aliased_flags(session: Session, aliased: list[int], column_count: int) -> list[int]:
    """Send every data party a flag per column, set for the label party's `aliased` indices."""
    roles, flags = session.roles, np.isin(np.arange(column_count), aliased)
    return broadcast_integers(
        session, roles.label, flags, column_count, Disclosure.ALIASED, roles.parties
    )
