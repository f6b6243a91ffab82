"""Correlated OTs at 31 bits each: SoftSpokenOT (Roy, ePrint 2022/192), semi-honest, k = 4.

The receiver has 32 trees of 16 key streams r_x. The sender's copy of each tree is punctured at a
secret index D. The receiver computes u, the XOR of all 16, and v_j, the XOR of those where x has
bit j set. The XOR of those where x ^ D has bit j set excludes r_D, and equals v_j ^ (u & D_j).

The first tree's u gives the choice bits c, and the receiver sends every other tree's u ^ c. Across
the 128 columns, the sender then has q = t ^ (c & secret), where the receiver has t.
"""

import hashlib

import numpy as np
from cryptography.hazmat.primitives.ciphers import CipherContext
from numpy.typing import NDArray

from mpc.ot.columns import create_key_streams, transpose_bits
from mpc.ring import RingArray

BASE_TRANSFERS = 128
BATCH_SIZE = 1 << 17
_DEPTH = 4
_LEAF_COUNT = 1 << _DEPTH
_TREE_COUNT = BASE_TRANSFERS // _DEPTH
_WORD_COUNT = BATCH_SIZE // 64
_ZEROS = bytes(8 * _WORD_COUNT)

CORRECTION_SHAPE = _TREE_COUNT - 1, _WORD_COUNT


class OtReceiver:
    """`keys` holds both keys of each base OT. The sender needs `level_sums`.

    A node's children are its hash. At each level, the XOR of the left children and that of the
    right children are masked with the two keys of one base OT.
    """

    def __init__(self, keys: RingArray) -> None:
        self.level_sums = keys.reshape(2, _TREE_COUNT, _DEPTH, 2).copy()
        nodes = self.level_sums[:, :, 0].transpose(1, 0, 2)  # The keys are the first level.
        for level in range(1, _DEPTH):
            children = _expand_nodes(nodes)
            self.level_sums[:, :, level] ^= np.bitwise_xor.reduce(children, axis=2)
            nodes = np.concatenate([*children], axis=1)
        self.level_sums = self.level_sums[:, :, 1:]
        self._streams = create_key_streams(nodes.reshape(-1, 2))

    def extend_batch(self) -> tuple[NDArray[np.bool_], RingArray, RingArray]:
        """Return BATCH_SIZE random choice bits, their t, and the corrections for the sender."""
        totals, columns = _fold_streams(self._streams)
        bits = np.unpackbits(totals[0].view(np.uint8), bitorder="little").view(np.bool_)
        choices = bits.reshape(_WORD_COUNT, 64).T.ravel()
        return choices, _transpose_columns(columns), totals[1:] ^ totals[0]


class OtSender:
    """Takes uniform secret `choices`, the `keys` they selected, and the receiver's `level_sums`.

    D is the complement of `choices`. Node x is stored at x ^ D, so the punctured node is first.
    """

    def __init__(self, choices: NDArray[np.bool_], keys: RingArray, level_sums: RingArray) -> None:
        punctured = ~choices.reshape(_TREE_COUNT, _DEPTH)
        keys = keys.reshape(_TREE_COUNT, _DEPTH, 2)
        nodes = np.stack([np.zeros_like(keys[:, 0]), keys[:, 0]], axis=1)
        for level in range(1, _DEPTH):
            children, path_bit = _expand_nodes(nodes), punctured[:, level, None]
            on_path, off_path = np.where(path_bit[..., None], children[::-1], children)
            total = np.where(path_bit, *level_sums[:, :, level - 1]) ^ keys[:, level]
            off_path[:, 0] = total ^ np.bitwise_xor.reduce(off_path[:, 1:], axis=1)
            nodes = np.concatenate([on_path, off_path], axis=1)
        # A stream's counter depends on its unpermuted index.
        punctured_leaves = np.repeat(punctured @ 2 ** np.arange(_DEPTH), _LEAF_COUNT)
        indices = np.arange(_TREE_COUNT * _LEAF_COUNT) ^ punctured_leaves
        streams = create_key_streams(nodes.reshape(-1, 2)[indices])
        self._streams = [streams[index] for index in indices]
        self._punctured_mask = -punctured.astype(np.uint64)[..., None]
        secret = np.packbits(punctured, bitorder="little").view(np.uint64)
        self._secrets = np.tile(secret, (BATCH_SIZE, 1))

    def extend_batch(self, corrections: RingArray) -> RingArray:
        """Return q and q ^ secret for the next BATCH_SIZE OTs: (2, BATCH_SIZE, 2)."""
        _, columns = _fold_streams(self._streams)
        for tree, correction in enumerate(corrections, 1):
            columns[tree] ^= correction & self._punctured_mask[tree]
        both = np.empty((2, BATCH_SIZE, 2), np.uint64)
        both[0] = _transpose_columns(columns)
        np.bitwise_xor(both[0], self._secrets, out=both[1])
        return both


def _expand_nodes(nodes: RingArray) -> RingArray:
    """Return the left and right child of each of `nodes`, along a new first axis."""
    digests = b"".join(
        hashlib.sha256(b"ssglm/1/ot tree" + tree.to_bytes(1) + node.tobytes()).digest()
        for tree, level in enumerate(nodes)
        for node in level
    )
    return np.moveaxis(np.frombuffer(digests, np.uint64).reshape(_TREE_COUNT, -1, 2, 2), 2, 0)


def _fold_streams(streams: list[CipherContext]) -> tuple[RingArray, RingArray]:
    """Return, per tree, the XOR of all streams and, per j, of those whose index has bit j set."""
    totals = np.empty((_TREE_COUNT, _WORD_COUNT), np.uint64)
    columns = np.empty((_TREE_COUNT, _DEPTH, _WORD_COUNT), np.uint64)
    buffer = np.empty((_LEAF_COUNT + 1, _WORD_COUNT), np.uint64)  # `update_into` needs extra space.
    views = [buffer[leaf:].data.cast("B") for leaf in range(_LEAF_COUNT)]
    for tree in range(_TREE_COUNT):
        for stream, view in zip(streams[tree * _LEAF_COUNT :], views, strict=False):
            stream.update_into(_ZEROS, view)
        for bit in reversed(range(_DEPTH)):
            upper = buffer[1 << bit : 2 << bit]
            np.bitwise_xor.reduce(upper, out=columns[tree, bit])
            buffer[: 1 << bit] ^= upper
        totals[tree] = buffer[0]
    return totals, columns


def _transpose_columns(columns: RingArray) -> RingArray:
    """Return each OT's 128 bits. Bit b of a column's word w goes to row b _WORD_COUNT + w."""
    rows = np.empty((BATCH_SIZE, 2), np.uint64)
    for word, half in enumerate(columns.reshape(2, 64, _WORD_COUNT)):
        transpose_bits(half)
        rows[:, word] = half.ravel()
    return rows
