"""Shares of one holder's plaintext matrix times the other's encrypted matrix, in two rounds."""

from collections.abc import Sequence
from itertools import product as cartesian_product
from typing import Any, NamedTuple

import numpy as np

from mpc.backends import uint128
from mpc.lattice.parameters import LIMB_BITS, LatticeParameters
from mpc.lattice.scheme import BfvScheme
from mpc.lattice.tiling import Tiling
from mpc.ot.link import HolderLink
from mpc.ring import RingArray


class LatticeProduct(NamedTuple):
    """Holder `owner` has `plain`, of `bits` signed bits, and the other has `secret`."""

    owner: int
    bits: int
    plain: RingArray
    secret: RingArray
    tiling: Tiling


class LatticeMultiplier:
    """Generates one key pair per parameter set, on first use."""

    def __init__(self, link: HolderLink) -> None:
        self._link = link
        self._schemes: dict[LatticeParameters, BfvScheme] = {}

    def compute_products(self, products: Sequence[LatticeProduct]) -> list[RingArray]:
        link = self._link
        for parameters in (product.tiling.parameters for product in products):
            if parameters not in self._schemes:
                self._schemes[parameters] = BfvScheme(link, parameters)
        shares = [np.empty((len(p.plain), p.secret.shape[1]), p.plain.dtype) for p in products]
        jobs = [
            (self._schemes[product.tiling.parameters], product, share)
            for product, share in zip(products, shares, strict=True)
        ]
        local_jobs = [job for job in jobs if job[1].owner == link.holder]
        remote_jobs = [job for job in jobs if job[1].owner != link.holder]
        link.send_arrays(
            "lattice operand", [a for job in remote_jobs for a in _encrypt_operand(*job[:2])]
        )
        link.send_arrays(
            "lattice result", [a for job in local_jobs for a in _evaluate_product(*job)]
        )
        for job in remote_jobs:
            _decrypt_result(*job)
        return shares


def _encrypt_operand(scheme: BfvScheme, product: LatticeProduct) -> list[RingArray]:
    tiling = product.tiling
    tiles = cartesian_product(tiling.split_axis(1), tiling.split_axis(2))
    polynomials = (tiling.encode_right(product.secret[tile]) for tile in tiles)
    return [array for polynomial in polynomials for array in scheme.encrypt_polynomial(polynomial)]


def _evaluate_product(
    scheme: BfvScheme, product: LatticeProduct, share: RingArray
) -> list[RingArray]:
    """Write this holder's share into `share`, and return the arrays to send."""
    tiling, messages = product.tiling, []
    limbs = _split_limbs(product.plain, product.bits)
    totals: list[list[Any]] = [[None] * tiling.tile_counts[2] for _ in tiling.split_axis(0)]
    for inner in tiling.split_axis(1):
        ciphertexts = [scheme.receive_ciphertext(len(limbs)) for _ in tiling.split_axis(2)]
        row_totals = zip(tiling.split_axis(0), totals, strict=True)
        for (rows, sums), limb in cartesian_product(row_totals, range(len(limbs))):
            tile = limbs[limb][rows, inner]
            # SEAL rejects a zero plaintext. Multiply by ones and discard, to equalise timing.
            is_zero = not tile.any()
            plain = scheme.encode_plaintext(tiling.encode_left(tile + is_zero))
            for column, multiples in enumerate(ciphertexts):
                total = scheme.add_product(sums[column], multiples[limb], plain)
                sums[column] = sums[column] if is_zero else total
    for rows, sums in zip(tiling.split_axis(0), totals, strict=True):
        for columns, total in zip(tiling.split_axis(2), sums, strict=True):
            arrays, elements = scheme.mask_result(total, tiling.get_result_indices(rows, columns))
            share[rows, columns].flat[:] = elements
            messages += arrays
    return messages


def _decrypt_result(scheme: BfvScheme, product: LatticeProduct, share: RingArray) -> None:
    tiles = list(cartesian_product(product.tiling.split_axis(0), product.tiling.split_axis(2)))
    results = scheme.decrypt_results([product.tiling.get_result_indices(*tile) for tile in tiles])
    for tile, elements in zip(tiles, results, strict=True):
        share[tile].flat[:] = elements


def _split_limbs(elements: RingArray, bits: int) -> list[RingArray]:
    """Split signed `bits`-bit integers into int64 limbs, lowest first; only the last is signed."""
    if elements.dtype != uint128.DTYPE:
        elements = elements.view(f"i{elements.itemsize}").astype(np.int64, copy=False)
        if bits <= LIMB_BITS:
            return [elements]
        elements = uint128.from_signed(elements.view(np.uint64))
    limbs = []
    for _ in range(LIMB_BITS, bits, LIMB_BITS):
        limbs.append(elements["low"].view(np.int64) & (1 << LIMB_BITS) - 1)
        elements = uint128.shift_right(elements, LIMB_BITS)
    return [*limbs, elements["low"].view(np.int64)]
