"""Expands a secret index into a shared one-hot vector, after Pika (Wagh, PETS 2022)."""

from typing import NamedTuple

import numpy as np

from mpc.ring import Floats, RingArray
from mpc.scheduler import RoundMessage
from mpc.session import Session, exchange_message
from mpc.shape_only import create_shape_only
from mpc.shared import Shared


class SignedOneHot(NamedTuple):
    """Holder i's bits e_i and signs s_i, where s0 s1 (e0 - e1) is the one-hot vector.

    `bits` has shape (width / 64, count). Neither holder learns s0 s1, which would reveal the other
    holder's bit at the index.
    """

    bits: RingArray
    sign: Floats


class OneHotSelector:
    """Single-use one-hot vectors at random indices r. `sign` is available from construction.

    The XOR shares differ in one bit, so their popcounts differ by the sign s0 s1, and bit 1 of that
    difference splits into one term per holder. `width` is 64, 128 or 256.
    """

    def __init__(self, session: Session, width: int, count: int) -> None:
        self._session, self._width = session, width
        self._r, self._one_hot = session.provider.draw_one_hot(width, count)
        self.sign: Floats = create_shape_only((count,), np.float64)
        if session.holder is not None:
            popcount = np.bitwise_count(self._one_hot).sum(axis=0, dtype=np.uint8)
            self.sign = 1.0 - ((popcount + session.holder) & 2)

    def rotate_to(self, index: Shared) -> RingArray:
        """Open `index - r`, which is uniform, and rotate the vectors by it.

        Cost: one round; 2 + width / 8 bytes per element in total.
        """
        one_hot, masked = self._one_hot, index.elements - self._r
        del self._r  # Prevents reuse of r as the mask of a second index.
        (remote,) = exchange_message(self._session, RoundMessage("select", [masked]))
        if self._session.holder is None:
            return one_hot
        rotation = (masked + remote) & self._width - 1
        bit_shift = (rotation & 63).astype(np.uint64)
        bits: RingArray = one_hot << bit_shift | np.roll(one_hot, 1, axis=0) >> 64 - bit_shift
        for step in (1, 2)[: len(one_hot) // 2]:
            roll_mask = -((rotation >> 6) & step != 0).astype(np.uint64)
            bits ^= (bits ^ np.roll(bits, step, axis=0)) & roll_mask
        return bits


def expand_index(session: Session, index: Shared, width: int) -> SignedOneHot:
    selector = OneHotSelector(session, width, index.shape[0])
    return SignedOneHot(selector.rotate_to(index), selector.sign)
