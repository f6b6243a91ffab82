"""AES-CTR pseudorandom generators for masks, seeded per job by the operating system."""

import math
import secrets

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from numpy.typing import DTypeLike

from mpc.ring import RingArray, Shape

SEED_BYTES = 32
_ZEROS = memoryview(bytes(1 << 17))
_BLOCK_BYTES = 16


def generate_seed() -> RingArray:
    return np.frombuffer(secrets.token_bytes(SEED_BYTES), np.uint8)


class PseudorandomGenerator:
    """Generates uniform arrays. The same `seed` and `purpose` give the same sequence."""

    def __init__(self, seed: RingArray, purpose: str) -> None:
        key = HKDFExpand(hashes.SHA256(), 16, f"ssglm/1/{purpose}".encode()).derive(seed.tobytes())
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()

    def draw_array(self, shape: Shape, dtype: DTypeLike) -> RingArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = np.empty(size + _BLOCK_BYTES, np.uint8)  # `update_into` needs one extra block.
        for start in range(0, size, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: size - start], buffer.data[start:])
        return np.ndarray(shape, dtype, buffer)
