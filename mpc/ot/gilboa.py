"""Cross products from one OT per bit of the narrower factor, after Gilboa.

The OTs have random choice bits c, so the receiver sends d = x ^ c while the sender sends its
corrections. Bit i of x is d_i + (1 - 2 d_i) c_i, and so

    x y  =  d y  +  the sum of 2^i (1 - 2 d_i) c_i y

where the sender knows d y and both have shares of each c_i y. The top bit has weight -2^i.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc.ot import correlated
from mpc.ot.link import HolderLink
from mpc.ot.pool import RandomOtPool
from mpc.ring import Ring, RingArray

_ROUND_TRANSFERS = 1 << 19
_ROUND_BYTES = 1 << 24  # Pad bytes per round.
_BLOCK_BYTES = 1 << 18  # Pad bytes per block, so that its temporaries stay in cache.


class OtProduct(NamedTuple):
    """The receiver's `x`, (count,), of `bits` signed bits, times the sender's `y`, (length, count).

    A holder reads only the shape of the other holder's factor.
    """

    receiver: int
    bits: int
    x: RingArray
    y: RingArray

    @property
    def transfer_count(self) -> int:
        return self.bits * len(self.x)

    @property
    def pad_bytes(self) -> int:
        return self.bits * self.y.nbytes

    def split_evenly(self, part_count: int) -> list[OtProduct]:
        bounds = pairwise(len(self.x) * k // part_count for k in range(part_count + 1))
        return [OtProduct(self.receiver, self.bits, self.x[a:b], self.y[:, a:b]) for a, b in bounds]


def estimate_cost(ring: Ring, bits: int, count: int, length: int) -> float:
    """Return the approximate microseconds at both holders combined, including transmission."""
    return bits * count * (0.08 + length * ring.bits * 0.0004)


def compute_products(
    link: HolderLink, pool: RandomOtPool, ring: Ring, products: Sequence[OtProduct]
) -> list[RingArray]:
    """Return a share of each of `products`, which must all be non-empty."""
    round_count = max(
        max(-(-p.transfer_count // _ROUND_TRANSFERS), -(-p.pad_bytes // _ROUND_BYTES))
        for p in products
    )
    shares: list[list[RingArray]] = [[] for _ in products]
    for parts in zip(*(product.split_evenly(round_count) for product in products), strict=True):
        blocks = [
            (index, block)
            for index, part in enumerate(parts)
            for block in part.split_evenly(part.pad_bytes // _BLOCK_BYTES + 1)
            if len(block.x)
        ]
        results = _run_round(link, pool, ring, [block for _, block in blocks])
        for (index, _), share in zip(blocks, results, strict=True):
            shares[index].append(share)
    return [np.concatenate(parts, axis=1) for parts in shares]


def _run_round(
    link: HolderLink, pool: RandomOtPool, ring: Ring, blocks: Sequence[OtProduct]
) -> list[RingArray]:
    receive_count = sum(block.transfer_count for block in blocks if block.receiver == link.holder)
    send_count = sum(block.transfer_count for block in blocks) - receive_count
    pool.reserve_transfers(send_count, receive_count)
    endpoints = [
        (_ProductReceiver if block.receiver == link.holder else _ProductSender)(pool, ring, block)
        for block in blocks
    ]
    link.send_arrays("ot product", [endpoint.message for endpoint in endpoints])
    return [endpoint.compute_share(link) for endpoint in endpoints]


class _ProductReceiver:
    def __init__(self, pool: RandomOtPool, ring: Ring, block: OtProduct) -> None:
        self._ring, self._length = ring, len(block.y)
        self._choices, self._keys = pool.take_receiver_keys(block.bits, len(block.x))
        octets = block.x[:, None].view(np.uint8).T
        bits = np.unpackbits(octets, axis=0, count=block.bits, bitorder="little")
        self._flips = bits ^ self._choices.view(np.uint8)
        self.message = np.packbits(self._flips)

    def compute_share(self, link: HolderLink) -> RingArray:
        ring, signs = self._ring, _negate_top_row(1 - 2 * self._flips)
        terms = correlated.receive_correction(link, ring, self._keys, self._choices, self._length)
        return correlated.compute_weighted_sum(ring, terms, signs)


class _ProductSender:
    def __init__(self, pool: RandomOtPool, ring: Ring, block: OtProduct) -> None:
        self._ring, self._block = ring, block
        keys = pool.take_sender_keys(block.bits, len(block.x))
        self.message, self._pads = correlated.create_correction(ring, keys, block.y[:, None])

    def compute_share(self, link: HolderLink) -> RingArray:
        ring, block = self._ring, self._block
        packed = link.receive_array((-(-block.transfer_count // 8),), np.uint8)
        flips = np.unpackbits(packed, count=block.transfer_count).reshape(block.bits, -1)
        extended = flips[np.minimum(np.arange(ring.bits), block.bits - 1)]
        octets = extended.reshape(-1, 8, flips.shape[1]) << np.arange(8, dtype=np.uint8)[:, None]
        d = np.ascontiguousarray(np.bitwise_or.reduce(octets, axis=1).T).view(ring.dtype)[:, 0]
        pads = correlated.compute_weighted_sum(ring, self._pads, _negate_top_row(1 - 2 * flips))
        return ring.subtract(ring.multiply(block.y, d), pads)


def _negate_top_row(signs: RingArray) -> NDArray[np.int8]:
    """Negate the top bit's row of `signs` in place, and return `signs` as int8."""
    signs[-1] = -signs[-1]
    return signs.view(np.int8)
