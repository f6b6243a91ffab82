"""Correlated OT: shares of a random choice bit times the sender's element, from one random OT.

The sender sends y + k0 - k1. The receiver adds that to its pad if its choice c is 1, and obtains k0
+ c y. Arrays have shape (length, bits, count). Row i along `bits` will be multiplied by 2^(low_bit
+ i), so the bytes that this shifts out of the ring are never sent.
"""

import math

import numpy as np
from numpy.typing import NDArray

from mpc.backends import uint128
from mpc.ot.link import HolderLink
from mpc.ot.pool import OtKeys
from mpc.ring import Z128, Ring, RingArray

_POWERS = np.concatenate([Z128.from_int(1 << exponent) for exponent in range(256)])


def create_correction(
    ring: Ring, keys: OtKeys, elements: RingArray, low_bit: int = 0
) -> tuple[RingArray, RingArray]:
    """Return the sender's message for y = `elements`, and k0."""
    first, second = keys.derive_pads(ring.dtype, len(elements))
    masked = np.ascontiguousarray(ring.subtract(ring.add(first, elements), second))
    return np.concatenate(_get_byte_planes(masked, low_bit), axis=1), first


def receive_correction(
    link: HolderLink,
    ring: Ring,
    keys: OtKeys,
    choices: NDArray[np.bool_],
    length: int,
    low_bit: int = 0,
) -> RingArray:
    """Receive the sender's message and return k0 + c y."""
    elements = np.zeros((length, *keys.shape), ring.dtype)
    planes = _get_byte_planes(elements, low_bit)
    rows = sum(plane.shape[1] for plane in planes)
    message, start = link.receive_array((length, rows, keys.shape[1]), np.uint8), 0
    for plane in planes:
        rows = plane.shape[1]
        plane[...] = message[:, start : start + rows] * choices[:rows].view(np.uint8)
        start += rows
    return ring.add(elements, keys.derive_pads(ring.dtype, length))


def compute_weighted_sum(
    ring: Ring, elements: RingArray, signs: NDArray[np.int8], low_bit: int = 0
) -> RingArray:
    """Sum signs[i] 2^(low_bit + i) elements[:, i] over i. `signs` has shape (bits, count)."""
    if ring is Z128:
        return _compute_weighted_sum_z128(elements, signs, low_bit)
    exponents = np.arange(low_bit, low_bit + len(signs), dtype=ring.dtype)[:, None]
    total: RingArray = np.einsum("lbc,bc->lc", elements, signs.astype(ring.dtype) << exponents)
    return total


def _compute_weighted_sum_z128(
    elements: RingArray, signs: NDArray[np.int8], low_bit: int
) -> RingArray:
    """Use groups of up to 16 rows and 32-bit limbs, whose sums are exact in float64."""
    length, bits, count = elements.shape
    group_size = math.gcd(bits, 16)
    limbs = elements[..., None].view(np.uint32).reshape(length, -1, group_size, count, 4)
    weights = signs.reshape(-1, group_size, count).swapaxes(1, 2) * np.exp2(np.arange(group_size))
    limbs = limbs.swapaxes(2, 3).astype(np.float64)
    sums = (weights[:, :, None] @ limbs)[..., 0, :].astype(np.int64)
    group_exponents = np.arange(low_bit, low_bit + bits, group_size)
    exponents = group_exponents[:, None, None] + np.arange(0, 128, 32)
    terms = uint128.multiply(uint128.from_signed(sums.view(np.uint64)), _POWERS[exponents])
    return uint128.sum_axis(uint128.sum_axis(terms, 1), 3)[:, 0, :, 0]


def _get_byte_planes(elements: RingArray, low_bit: int) -> list[RingArray]:
    """Return a view of each byte of `elements`, in the rows where it survives the shift."""
    octets, bits = elements[..., None].view(np.uint8), 8 * elements.itemsize - low_bit
    return [octets[:, : bits - low, :, low // 8] for low in range(0, bits, 8)]
