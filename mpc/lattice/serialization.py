"""Transfers polynomials between NumPy and SEAL.

TenSEAL exposes bulk data only through SEAL's serialisation to a path, which is an in-memory file
where available. Peer data is never parsed: it is the payload of a locally built frame.
"""

import os
import struct
import tempfile
import weakref
from compression import zstd
from typing import Any

import numpy as np
from tenseal import sealapi

from mpc.ring import RingArray

SEED_BYTES = 64
_HEADER = struct.Struct("<HBBBBHQ")  # Magic, header size, version, compression, reserved, size.
_CIPHERTEXT = struct.Struct("<4Q?3QdQ")  # Level, NTT form, polynomials, degree, primes, 1.0, 1.
_PLAINTEXT = struct.Struct("<4QQd")  # No level, coefficients, 1.0.
_SEAL = sealapi.Serialization.SEALHeader()
_VERSION = _SEAL.version_major, _SEAL.version_minor
_BLAKE2XB = b"\x01"


class SealSerializer:
    def __init__(self) -> None:
        self._is_on_disk = not hasattr(os, "memfd_create")
        if not self._is_on_disk:
            self._descriptor = os.memfd_create("seal")
            self._path = f"/proc/self/fd/{self._descriptor}"
            weakref.finalize(self, os.close, self._descriptor)
        else:
            self._descriptor, self._path = tempfile.mkstemp(prefix="ssglm-")
            weakref.finalize(self, _remove_file, self._descriptor, self._path)

    def extract_residues(self, seal_object: Any) -> tuple[RingArray, RingArray]:
        """Return a ciphertext's or public key's residues, (polynomials, primes, degree), and seed.

        If there is a seed, it replaces the second polynomial, and only the first is returned.
        """
        seal_object.save(self._path)
        os.lseek(self._descriptor, _HEADER.size, os.SEEK_SET)
        packed = os.read(self._descriptor, os.fstat(self._descriptor).st_size)
        self._truncate_file()
        body = zstd.ZstdDecompressor().decompress(packed)
        *_, degree, prime_count, _, _ = _CIPHERTEXT.unpack_from(body)
        start = _CIPHERTEXT.size + _HEADER.size + 8
        word_count = int.from_bytes(body[start - 8 : start], "little")
        residues = np.frombuffer(body, np.uint64, word_count, start)
        seed = np.frombuffer(body[start + residues.nbytes :][-SEED_BYTES:], np.uint8)
        return residues.reshape(-1, prime_count, degree), seed

    def load_ciphertext(
        self,
        context: Any,
        level: list[int],
        residues: RingArray,
        seed: RingArray | None = None,
        *,
        key: bool = False,
    ) -> Any:
        """Invert `extract_residues`. A public key is in NTT form. SEAL range-checks `residues`."""
        _, prime_count, degree = residues.shape
        metadata = _CIPHERTEXT.pack(*level, key, 2, degree, prime_count, 1.0, 1)
        parts = [metadata, *_serialize_array(residues)]
        if seed is not None:
            parts += _prepend_header([_BLAKE2XB, seed.tobytes()])
        seal_object = sealapi.PublicKey() if key else sealapi.Ciphertext()
        return self._load_object(seal_object, context, parts)

    def load_plaintext(self, context: Any, coefficients: RingArray) -> Any:
        metadata = _PLAINTEXT.pack(0, 0, 0, 0, len(coefficients), 1.0)
        parts = [metadata, *_serialize_array(coefficients)]
        return self._load_object(sealapi.Plaintext(), context, parts)

    def _load_object(self, seal_object: Any, context: Any, parts: list[bytes]) -> Any:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, b"".join(_prepend_header(parts)))
        try:
            seal_object.load(context, self._path)
        finally:
            self._truncate_file()
        return seal_object

    def _truncate_file(self) -> None:
        """Erase an on-disk file: its content is secret and would outlive a killed process."""
        if self._is_on_disk:
            os.ftruncate(self._descriptor, 0)


def _prepend_header(parts: list[bytes]) -> list[bytes]:
    """Prepend SEAL's header for uncompressed data to `parts`."""
    size = _HEADER.size + sum(map(len, parts))
    return [_HEADER.pack(_SEAL.magic, _HEADER.size, *_VERSION, 0, 0, size), *parts]


def _serialize_array(words: RingArray) -> list[bytes]:
    return _prepend_header([words.size.to_bytes(8, "little"), words.tobytes()])


def _remove_file(descriptor: int, path: str) -> None:
    os.close(descriptor)
    os.unlink(path)
