"""Communication rounds in which both holders send simultaneously."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from mpc.channel import Channel
from mpc.ring import RingArray, Shape


class HolderLink:
    """The endpoint at `holder`. In a round, each holder sends once, then reads all the peer sent.

    Both holders therefore never block on sending at the same time, whatever the message sizes.
    """

    def __init__(self, channel: Channel, holder: int, peer: str) -> None:
        self.channel, self.holder, self.peer = channel, holder, peer
        self.round_count, self._step = 0, ""

    def send_arrays(self, step: str, arrays: Sequence[RingArray]) -> None:
        """Start a round by sending `arrays`."""
        self.round_count, self._step = self.round_count + 1, step
        self.channel.send_arrays(self.peer, step, *arrays)

    def receive_array(self, shape: Shape, dtype: DTypeLike) -> RingArray:
        """Return the peer's next array in this round."""
        return self.channel.receive_array(self.peer, self._step, shape, dtype)

    def exchange_array(self, step: str, array: RingArray) -> RingArray:
        self.send_arrays(step, [array])
        return self.receive_array(array.shape, array.dtype)
