"""The transport interface that protocols use."""

from typing import Protocol

from numpy.typing import DTypeLike

from mpc.ring import RingArray, Shape


class Channel(Protocol):
    """Private, authenticated, ordered links from one role to each other role in one job.

    Every shape is public, so the receiver specifies it and a sender cannot force a larger
    allocation. Both methods raise PartyError once the job has failed at any role.
    """

    def send_arrays(self, peer: str, step: str, *arrays: RingArray) -> None:
        """Queue copies of `arrays` for `peer`. Blocks only if `peer` is far behind."""

    def receive_array(self, peer: str, step: str, shape: Shape, dtype: DTypeLike) -> RingArray:
        """Return the next array from `peer`, read-only. Its step and size must match."""
