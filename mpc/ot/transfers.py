"""Any number of 1-out-of-2 OTs of random 128-bit keys, from 128 base OTs.

Cost: 16 bytes from the receiver per OT, and no reply.
"""

import numpy as np
from numpy.typing import NDArray

from mpc.channel import Channel
from mpc.ot import base
from mpc.ot.blocks import TweakableHash
from mpc.ot.extension import ExtensionReceiver, ExtensionSender, draw_choice_bits
from mpc.randomness import SEED_BYTES, generate_seed
from mpc.ring import RingArray

_SECURITY_BITS = 128


class IknpSender:
    def __init__(self, channel: Channel, peer: str) -> None:
        self._hash = TweakableHash(channel.receive_array(peer, "ot hash", (SEED_BYTES,), np.uint8))
        choices = draw_choice_bits(_SECURITY_BITS)
        keys = base.run_receiver(channel, peer, choices)
        self._extension = ExtensionSender(channel, peer, choices, keys)

    def generate_key_pairs(self, count: int) -> RingArray:
        """Return both keys of each of the next `count` OTs: (2, count, 2) uint64."""
        rows = self._extension.extend_rows(count)
        return self._hash(np.stack([rows, rows ^ self._extension.secret]))


class IknpReceiver:
    def __init__(self, channel: Channel, peer: str) -> None:
        seed = generate_seed()
        channel.send_arrays(peer, "ot hash", seed)
        self._hash = TweakableHash(seed)
        keys = base.run_sender(channel, peer, _SECURITY_BITS)
        self._extension = ExtensionReceiver(channel, peer, keys)

    def receive_keys(self, choices: NDArray[np.bool_]) -> RingArray:
        """Return the key that each of `choices` selects in the next OTs: (count, 2) uint64."""
        rows = -np.stack([choices, choices], axis=1).astype(np.uint64)  # All ones or all zeros.
        return self._hash(self._extension.extend_rows(rows))
