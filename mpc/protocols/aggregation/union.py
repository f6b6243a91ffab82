"""The union of the sites' sets, without revealing which sites, or how many, hold an item.

Only ORs of flags are opened, and each is a function of the union alone. Items' digests are hashed
into buckets. For each bit of a bucket, one flag says that some digest has a 1 there and another
that some digest has a 0. A bucket in which no bit has both holds one digest; the digests of the
other buckets are hashed again. One more OR then gives the bytes of each digest's item.
"""

import hashlib
from collections.abc import Collection
from itertools import accumulate, count, pairwise

import numpy as np
from numpy.typing import NDArray

from mpc.disclosure import Disclosure
from mpc.protocols.aggregation.secure_sum import SecureSum

MAX_ITEM_BYTES = 1020
_LENGTH_BYTES, _HASH_BYTES = 2, 10  # A digest is the item's length, then its hash.
_MIN_BUCKETS = 64
_BUCKETS_PER_COLLISION = 8


def compute_union(
    sums: SecureSum, items: Collection[bytes], max_count: int, disclosure: Disclosure
) -> list[bytes] | None:
    """Return the sorted union, or None if it exceeds `max_count`. Items fit MAX_ITEM_BYTES."""
    if sums.compute_or([len(items) > max_count], disclosure)[0]:
        return None
    local_items = {_compute_digest(item): item for item in items}
    digests = _pool_digests(sums, set(local_items), max_count, disclosure)
    if digests is None:
        return None
    lengths = [int.from_bytes(digest[:_LENGTH_BYTES]) for digest in digests]
    local_bytes = b"".join(
        local_items.get(d, bytes(length)) for d, length in zip(digests, lengths, strict=True)
    )
    data = _pool_bits(sums, np.frombuffer(local_bytes, np.uint8), disclosure).tobytes()
    return sorted(data[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0)))


def _compute_digest(item: bytes) -> bytes:
    return len(item).to_bytes(_LENGTH_BYTES) + hashlib.sha256(item).digest()[:_HASH_BYTES]


def _pool_digests(
    sums: SecureSum, pending: set[bytes], max_count: int, disclosure: Disclosure
) -> list[bytes] | None:
    """Return the union of the sites' `pending` digests, or None once it exceeds `max_count`."""
    digests: list[bytes] = []
    bucket_count, salts = _MIN_BUCKETS, count()
    while True:
        table = np.zeros((2, bucket_count, _LENGTH_BYTES + _HASH_BYTES), np.uint8)
        salt = next(salts).to_bytes(4)
        for digest in pending:
            bucket = int.from_bytes(hashlib.sha256(salt + digest).digest()) % bucket_count
            bits = np.frombuffer(digest, np.uint8)
            table[:, bucket] |= np.stack([bits, ~bits])
        ones, zeros = _pool_bits(sums, table, disclosure)
        digests += map(bytes, ones[((ones ^ zeros) == 0xFF).all(axis=1)])
        collision_count = int((ones & zeros).any(axis=1).sum())
        if len(digests) + 2 * collision_count > max_count:
            return None
        if not collision_count:
            return digests
        pending = pending.difference(digests)
        bucket_count = max(_MIN_BUCKETS, _BUCKETS_PER_COLLISION * collision_count)


def _pool_bits(
    sums: SecureSum, data: NDArray[np.uint8], disclosure: Disclosure
) -> NDArray[np.uint8]:
    """Return the bitwise OR of the sites' `data`."""
    return np.packbits(sums.compute_or(np.unpackbits(data), disclosure)).reshape(data.shape)
