"""Secret-sharing of one party's private input."""

from mpc.ring import Ring, RingArray, Shape
from mpc.session import Session
from mpc.shape_only import create_shape_only
from mpc.shared import Shared


def share_input(
    session: Session, owner: str, ring: Ring, shape: Shape, elements: RingArray | None
) -> Shared:
    """Return shares of `elements`, which `owner` supplies. Other roles' `elements` are ignored.

    A holder's input is its own share, the other share is zero, and nothing is sent. A contributor
    sends the second holder its input minus a pad, and the pad is the first holder's share.
    """
    second = session.roles.holders[1]
    if elements is None:
        elements = create_shape_only(shape, ring.dtype)
    if owner in session.roles.holders:
        is_owner = session.role == owner
        return session.wrap_share(ring, elements) if is_owner else session.zeros(ring, shape)
    if session.role == second:
        masked = session.channel.receive_array(owner, "input", shape, ring.dtype)
        return session.wrap_share(ring, masked)
    pad = session.draw_pad(owner, ring, shape)
    if session.role == owner:
        session.channel.send_arrays(second, "input", ring.subtract(elements, pad))
    return session.wrap_share(ring, pad)
