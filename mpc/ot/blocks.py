"""AES on arrays of 128-bit blocks, each stored as two 64-bit words."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mpc.randomness import PseudorandomGenerator
from mpc.ring import RingArray


class PseudorandomPermutation:
    """AES under a key derived from `seed` and `purpose`."""

    def __init__(self, seed: RingArray, purpose: str) -> None:
        self._key_prg = PseudorandomGenerator(seed, purpose)
        self.rotate_key()

    def rotate_key(self) -> None:
        """Switch to the next key, which gives an independent permutation."""
        key = self._key_prg.draw_array((16,), np.uint8).tobytes()
        self._cipher = Cipher(algorithms.AES(key), modes.ECB()).encryptor()

    def __call__(self, blocks: RingArray) -> RingArray:
        """Return the encryption of each of `blocks`."""
        buffer = np.empty(blocks.nbytes + 16, np.uint8)  # `update_into` needs one extra block.
        self._cipher.update_into(np.ravel(blocks).view(np.uint8).data, buffer.data)
        return np.ndarray(blocks.shape, np.uint64, buffer)


class TweakableHash:
    """Computes Q(P(x) ^ i) ^ P(x) for a new tweak i: correlation robust, by ePrint 2019/074, §7.4.

    The paper has Q = P. Here Q is rekeyed per call, so one guess cannot be tested on all a job's
    pads. Blocks have shape (..., count, 2), and tweaks repeat along the leading axes. The sender
    and the receiver must request the same counts in the same order.
    """

    def __init__(self, seed: RingArray) -> None:
        self.permute_blocks, self._next_tweak = PseudorandomPermutation(seed, "ot hash"), 0
        self._outer = PseudorandomPermutation(seed, "ot hash outer")

    def __call__(self, blocks: RingArray) -> RingArray:
        return self.expand_blocks(self.permute_blocks(blocks), 1)[..., 0, :, :]

    def expand_blocks(self, permuted: RingArray, length: int) -> RingArray:
        """Given `permuted` = P(x), hash x under `length` tweaks: (..., length, count, 2)."""
        inner, start = permuted[..., None, :, :], self._next_tweak
        self._next_tweak += 2 * length * permuted.shape[-2]
        tweaks = np.arange(start, self._next_tweak, dtype=np.uint64)
        self._outer.rotate_key()
        hashes = self._outer(inner ^ tweaks.reshape(length, *inner.shape[-2:]))
        hashes ^= inner
        return hashes
