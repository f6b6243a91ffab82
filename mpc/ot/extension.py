"""The OT extension of Ishai, Kilian, Nissim and Petrank (2003), for rows of any number of words.

One base OT per bit of a row, run in the opposite direction, gives any number of correlations

    q = t ^ (row & secret)

where the receiver inputs `row` and gets t, and the sender holds `secret` and gets q. Both must
request the same counts in the same order.
"""

import numpy as np
from numpy.typing import NDArray

from mpc.channel import Channel
from mpc.ot.columns import PrgMatrix
from mpc.randomness import PseudorandomGenerator, generate_seed
from mpc.ring import RingArray

_BATCH_ROWS = 1 << 14


def draw_choice_bits(count: int) -> NDArray[np.bool_]:
    return PseudorandomGenerator(generate_seed(), "ot choices").draw_array((count,), np.uint8) > 127


class ExtensionReceiver:
    """`keys` holds both keys of each base OT: (2, bits, 2)."""

    def __init__(self, channel: Channel, peer: str, keys: RingArray) -> None:
        self._channel, self._peer = channel, peer
        self._matrices = PrgMatrix(keys[0]), PrgMatrix(keys[1])

    def extend_rows(self, rows: RingArray) -> RingArray:
        """Return t. Sends `rows` masked by both key streams; the sender lacks one at each bit."""
        t = np.empty_like(rows)
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows[start : start + _BATCH_ROWS]
            first, second = (matrix.draw_rows(len(batch)) for matrix in self._matrices)
            t[start : start + _BATCH_ROWS] = first
            self._channel.send_arrays(self._peer, "ot rows", first ^ second ^ batch)
        return t


class ExtensionSender:
    """`choices` are uniform secret bits, and `keys` the keys that they selected: (bits, 2)."""

    def __init__(
        self, channel: Channel, peer: str, choices: NDArray[np.bool_], keys: RingArray
    ) -> None:
        self._channel, self._peer = channel, peer
        self._matrix = PrgMatrix(keys)
        self.secret: RingArray = np.packbits(choices, bitorder="little").view(np.uint64)

    def extend_rows(self, count: int) -> RingArray:
        """Return q for the next `count` rows."""
        q = np.empty((count, len(self.secret)), np.uint64)
        for start in range(0, count, _BATCH_ROWS):
            batch = q[start : start + _BATCH_ROWS]
            masked = self._channel.receive_array(self._peer, "ot rows", batch.shape, np.uint64)
            np.bitwise_xor(self._matrix.draw_rows(len(batch)), masked & self.secret, out=batch)
        return q
