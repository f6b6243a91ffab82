"""Base OTs of random keys on libsodium's Ed25519 group, after Chou and Orlandi (2015).

The sender sends A = aG. The receiver responds with B = bG + cA, which is uniform for either choice
c. The keys are hashes of aB and a(B - A), and the receiver's bA equals the chosen point.
"""

import hashlib
import secrets

import numpy as np
from nacl import bindings as sodium
from numpy.typing import NDArray

from mpc.channel import Channel
from mpc.errors import PartyError
from mpc.ring import RingArray

_POINT_BYTES = 32


def run_sender(channel: Channel, peer: str, count: int) -> RingArray:
    """Return both keys of each of `count` OTs: (2, count, 2) uint64."""
    scalar = _generate_scalar()
    public = sodium.crypto_scalarmult_ed25519_base_noclamp(scalar)
    channel.send_arrays(peer, "ot offer", np.frombuffer(public, np.uint8))
    shift = _multiply_point(scalar, public, peer)
    responses = channel.receive_array(peer, "ot answer", (count, _POINT_BYTES), np.uint8)
    keys = np.empty((2, count, 2), np.uint64)
    for index, response in enumerate(map(bytes, responses)):
        point = _multiply_point(scalar, response, peer)
        shifted = sodium.crypto_core_ed25519_sub(point, shift)
        keys[0, index] = _derive_key(index, public, response, point)
        keys[1, index] = _derive_key(index, public, response, shifted)
    return keys


def run_receiver(channel: Channel, peer: str, choices: NDArray[np.bool_]) -> RingArray:
    """Return the key that each of `choices` selects: (count, 2) uint64."""
    public = channel.receive_array(peer, "ot offer", (_POINT_BYTES,), np.uint8).tobytes()
    if not sodium.crypto_core_ed25519_is_valid_point(public):
        raise _create_point_error(peer)
    scalars = [_generate_scalar() for _ in choices]
    responses = []
    for scalar, choice in zip(scalars, choices.tolist(), strict=True):
        point = sodium.crypto_scalarmult_ed25519_base_noclamp(scalar)
        # Compute both responses, so that timing does not leak the number of set choice bits.
        responses.append((point, sodium.crypto_core_ed25519_add(point, public))[choice])
    channel.send_arrays(peer, "ot answer", np.frombuffer(b"".join(responses), np.uint8))
    keys = np.empty((len(choices), 2), np.uint64)
    for index, (scalar, response) in enumerate(zip(scalars, responses, strict=True)):
        keys[index] = _derive_key(index, public, response, _multiply_point(scalar, public, peer))
    return keys


def _generate_scalar() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))


def _multiply_point(scalar: bytes, point: bytes, peer: str) -> bytes:
    try:
        return sodium.crypto_scalarmult_ed25519_noclamp(scalar, point)
    except RuntimeError:  # libsodium rejects points outside the prime-order group.
        raise _create_point_error(peer) from None


def _create_point_error(peer: str) -> PartyError:
    return PartyError(f"{peer} sent an invalid curve point")


def _derive_key(index: int, *points: bytes) -> RingArray:
    message = b"".join((b"ssglm/1/base ot", index.to_bytes(8, "little"), *points))
    return np.frombuffer(hashlib.sha256(message).digest(), np.uint64, 2)
