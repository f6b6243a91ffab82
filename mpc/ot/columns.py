"""A bit matrix whose columns are key streams, generated in batches of rows."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from mpc.ring import RingArray

_WORD_BITS = 64


def create_key_streams(keys: RingArray) -> list[CipherContext]:
    """Return AES-CTR under each key. Counter ranges are disjoint, so a guess tests one stream."""
    return [
        Cipher(algorithms.AES(key.tobytes()), modes.CTR((j << 96).to_bytes(16))).encryptor()
        for j, key in enumerate(keys)
    ]


class PrgMatrix:
    """Column j is AES-CTR under `keys[j]`. Each word of a row needs 64 keys."""

    def __init__(self, keys: RingArray) -> None:
        self._ciphers = create_key_streams(keys)

    def draw_rows(self, count: int) -> RingArray:
        """Return the next `count` rows. Bit b of word w comes from column 64 w + b."""
        block_count, width = -(-count // _WORD_BITS), len(self._ciphers) // _WORD_BITS
        zeros = bytes(8 * block_count)
        streams = b"".join([cipher.update(zeros) for cipher in self._ciphers])
        columns = np.frombuffer(streams, np.uint64).reshape(width, _WORD_BITS, block_count)
        words = columns.transpose(1, 2, 0).copy()
        transpose_bits(words.reshape(_WORD_BITS, -1))
        return words.reshape(-1, width)[:count]


def transpose_bits(blocks: RingArray) -> None:
    """In each column of 64 words, exchange bit b of word a with bit a of word b, in place.

    Each of six passes swaps the off-diagonal quadrants of blocks half the previous size.
    """
    for half in (32, 16, 8, 4, 2, 1):
        pairs = blocks.reshape(_WORD_BITS // (2 * half), 2, -1)
        upper, lower = pairs[:, 0], pairs[:, 1]
        delta = upper >> half
        delta ^= lower
        delta &= (2**_WORD_BITS - 1) // (2**half + 1)  # The low half of every 2 * half bits.
        lower ^= delta
        delta <<= half
        upper ^= delta
