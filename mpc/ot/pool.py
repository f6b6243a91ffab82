"""Random OTs in both directions, precomputed in batches and consumed once each."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mpc.ot import base, softspoken
from mpc.ot.blocks import TweakableHash
from mpc.ot.extension import draw_choice_bits
from mpc.ot.link import HolderLink
from mpc.ot.softspoken import BASE_TRANSFERS, BATCH_SIZE
from mpc.randomness import generate_seed
from mpc.ring import RingArray, Shape


@dataclass(frozen=True)
class OtKeys:
    """One holder's keys for an array of OTs. The sender has both keys, along a first axis."""

    shape: Shape
    _permuted: RingArray = field(repr=False)
    _hash: TweakableHash

    def derive_pads(self, dtype: DTypeLike, length: int) -> RingArray:
        """Derive `length` new pads per key: (length, *shape), or two such arrays at the sender."""
        per_block, (*leading, count, _) = 16 // np.dtype(dtype).itemsize, self._permuted.shape
        block_count = -(-length // per_block)
        pads = self._hash.expand_blocks(self._permuted, block_count).view(dtype).swapaxes(-1, -2)
        pads = pads.reshape(*leading, block_count * per_block, count)[..., :length, :]
        return pads.reshape(*leading, length, *self.shape)


class RandomOtPool:
    """Both holders must reserve, take and expand the same counts in the same order."""

    def __init__(self, link: HolderLink) -> None:
        self._link, seed = link, generate_seed()
        self._receiver_hash = TweakableHash(seed)
        self._sender_hash = TweakableHash(link.exchange_array("ot hash", seed))
        choices = draw_choice_bits(BASE_TRANSFERS)
        for holder in (0, 1):
            link.round_count += 2
            if holder == link.holder:
                key_pairs = base.run_sender(link.channel, link.peer, BASE_TRANSFERS)
                self._receiver = softspoken.OtReceiver(key_pairs)
            else:
                keys = base.run_receiver(link.channel, link.peer, choices)
        sums = link.exchange_array("ot trees", self._receiver.level_sums)
        self._sender = softspoken.OtSender(choices, keys, sums)
        self._choices = _ArrayQueue()
        self._receiver_keys = _ArrayQueue()
        self._sender_keys = _ArrayQueue()

    def reserve_transfers(self, send_count: int, receive_count: int) -> None:
        """Ensure that this many OTs are available in each direction, in at most one round."""
        send_count -= self._sender_keys.length
        receive_count -= self._receiver_keys.length
        if max(send_count, receive_count) <= 0:
            return
        corrections = []
        for _ in range(0, receive_count, BATCH_SIZE):
            bits, rows, correction = self._receiver.extend_batch()
            self._choices.push_array(bits[:, None])
            self._receiver_keys.push_array(self._receiver_hash.permute_blocks(rows))
            corrections.append(correction)
        self._link.send_arrays("ot columns", corrections)
        for _ in range(0, send_count, BATCH_SIZE):
            correction = self._link.receive_array(softspoken.CORRECTION_SHAPE, np.uint64)
            rows = self._sender.extend_batch(correction)
            self._sender_keys.push_array(self._sender_hash.permute_blocks(rows))

    def take_sender_keys(self, bits: int, count: int) -> OtKeys:
        return OtKeys((bits, count), self._sender_keys.pop_rows(bits * count), self._sender_hash)

    def take_receiver_keys(self, bits: int, count: int) -> tuple[NDArray[np.bool_], OtKeys]:
        """Return uniform choice bits and the keys that they select."""
        shape = bits, count
        keys = OtKeys(shape, self._receiver_keys.pop_rows(bits * count), self._receiver_hash)
        return self._choices.pop_rows(bits * count).reshape(shape), keys


class _ArrayQueue:
    """A FIFO queue of arrays, concatenated along axis -2."""

    def __init__(self) -> None:
        self.length = 0
        self._arrays: deque[RingArray] = deque()

    def push_array(self, array: RingArray) -> None:
        self._arrays.append(array)
        self.length += array.shape[-2]

    def pop_rows(self, count: int) -> RingArray:
        """Requires 0 < count <= length."""
        self.length -= count
        parts = []
        while count:
            array = self._arrays.popleft()
            if array.shape[-2] > count:
                self._arrays.appendleft(array[..., count:, :])
            parts.append(array[..., :count, :])
            count -= parts[-1].shape[-2]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-2)
