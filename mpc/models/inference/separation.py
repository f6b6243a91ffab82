"""Detection of quasi-complete separation from the growth of the terms' variances."""

from mpc.protocols.compare import reduce_and
from mpc.protocols.fixed_point import SharedFixedPoint, stack
from mpc.session import Session
from mpc.shared import Shared

_MAX_STEP_GROWTH = 1.5  # A separated term's variance grows e-fold with each Newton step,
_MAX_TOTAL_GROWTH_BITS = 22  # until its weights underflow at 2^22 times its initial variance.


def check_variance_growth(
    initial: SharedFixedPoint, previous: SharedFixedPoint, current: SharedFixedPoint
) -> Shared:
    """Return secret bits (2, terms): `current` is within the per-step limit, and the total one."""
    limits = stack([previous * _MAX_STEP_GROWTH, initial.ldexp(_MAX_TOTAL_GROWTH_BITS)])
    return (limits - current).compute_sign_bits() + 1


def flag_separated_terms(session: Session, within_limits: Shared) -> Shared:
    """Return a secret bit per term, set if it fails either test of `check_variance_growth`."""
    return reduce_and(session, within_limits)[0] + 1
