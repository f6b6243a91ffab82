"""Products of one holder's array by the other's, by OT or lattice encryption, whichever costs less.

The choice depends only on shapes and bit widths, so both holders make the same one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpc.correlations.provider import Mask
from mpc.lattice import products as lattice
from mpc.lattice.parameters import LatticeParameters
from mpc.lattice.tiling import Tiling, select_tiling
from mpc.ot import gilboa
from mpc.ot.link import HolderLink
from mpc.ot.pool import RandomOtPool
from mpc.ring import BITS, Z8, Ring, RingArray

MaskPair = tuple[Mask, Mask]


class _ProductPlan(NamedTuple):
    """`left` supplies the OT choice bits or, with a `tiling`, is the plaintext matrix."""

    cost: float
    left: Mask
    right: Mask
    transposed: bool
    tiling: Tiling | None


class CrossMultiplier:
    def __init__(self, link: HolderLink, pool: RandomOtPool) -> None:
        self._link, self._pool, self._lattice = link, pool, lattice.LatticeMultiplier(link)

    def multiply_pairs(self, ring: Ring, pairs: Sequence[MaskPair]) -> list[RingArray]:
        """Return shares of (batch, rows, inner) times (batch, inner, columns) for each pair."""
        if ring is BITS:
            bits = [(_unpack_bits(a), _unpack_bits(b)) for a, b in pairs]
            return [np.packbits(share & 1, axis=0) for share in self.multiply_pairs(Z8, bits)]
        if len(pairs) == 1 and pairs[0][0].bits == pairs[0][1].bits:
            return [self._multiply_halves(ring, *pairs[0])]
        return self._run_plans(ring, [_select_plan(ring, a, b, (False, True)) for a, b in pairs])

    def _multiply_halves(self, ring: Ring, a: Mask, b: Mask) -> RingArray:
        """Split one product into halves with opposite holder roles, to balance the load."""
        batch, _, inner = a.elements.shape
        if batch > 1:
            first, second = slice(batch // 2), slice(batch // 2, None)
            halves = (a[first], b[first]), (a[second], b[second])
        else:
            first, second = slice(inner // 2), slice(inner // 2, None)
            halves = (a[..., first], b[:, first]), (a[..., second], b[:, second])
        plans = _select_plan(ring, *halves[0], (False,)), _select_plan(ring, *halves[1], (True,))
        shares = self._run_plans(ring, plans)
        return np.concatenate(shares) if batch > 1 else ring.add(*shares)

    def _run_plans(self, ring: Ring, plans: Sequence[_ProductPlan]) -> list[RingArray]:
        ot_products = [_to_ot_product(plan) for plan in plans if plan.cost and not plan.tiling]
        lattice_products = [
            lattice.LatticeProduct(a.owner, a.bits, a.elements[0], b.elements[0], tiling)
            for _, a, b, _, tiling in plans
            if tiling
        ]
        link, pool = self._link, self._pool
        terms = iter(gilboa.compute_products(link, pool, ring, ot_products) if ot_products else ())
        matrices = iter(
            self._lattice.compute_products(lattice_products) if lattice_products else ()
        )
        shares = []
        for cost, a, b, transposed, tiling in plans:
            (batch, rows, inner), columns = a.elements.shape, b.elements.shape[2]
            if tiling:
                share = next(matrices)[None]
            elif cost:
                share = next(terms).reshape(columns, batch, rows, inner)
                share = (ring.sum(share, 3) if inner > 1 else share)[..., 0].transpose(1, 2, 0)
            else:
                share = np.zeros((batch, rows, columns), ring.dtype)
            shares.append(share.swapaxes(1, 2) if transposed else share)
        return shares


def _select_plan(ring: Ring, a: Mask, b: Mask, orientations: Sequence[bool]) -> _ProductPlan:
    """Return the cheapest plan over `orientations` (True: transposed), of cost 0 if empty."""
    plans = []
    for transposed in orientations:
        left, right = (
            (m.with_elements(m.elements.swapaxes(1, 2)) for m in (b, a)) if transposed else (a, b)
        )
        (batch, rows, inner), columns = left.elements.shape, right.elements.shape[2]
        if not math.prod((batch, rows, inner, columns)):
            return _ProductPlan(0, a, b, False, None)
        cost = gilboa.estimate_cost(ring, left.bits, left.elements.size, columns)
        plans.append(_ProductPlan(cost, left, right, transposed, None))
        if batch == 1 and ring.bits >= 32:
            parameters = LatticeParameters.select_for_product(ring, left.bits)
            if tiling := select_tiling(parameters, left.bits, (rows, inner, columns)):
                plans.append(_ProductPlan(tiling.cost, left, right, transposed, tiling))
    return min(plans, key=lambda plan: plan.cost)


def _to_ot_product(plan: _ProductPlan) -> gilboa.OtProduct:
    """Pair each entry of `plan.left`, as the choice bits, with its row of `plan.right`."""
    _, a, b, _, _ = plan
    rows = b.elements.transpose(2, 0, 1)[:, :, None]
    y = np.broadcast_to(rows, (len(rows), *a.elements.shape)).reshape(len(rows), -1)
    return gilboa.OtProduct(a.owner, a.bits, a.elements.reshape(-1), y)


def _unpack_bits(packed: Mask) -> Mask:
    """Return each bit as an element of Z8, in which products are correct modulo 2."""
    return Mask(packed.owner, np.unpackbits(packed.elements, axis=0), 1)
