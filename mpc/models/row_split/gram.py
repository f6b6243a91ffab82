"""The pooled X'X on shares, which detects aliased columns and initialises the inverses."""

import numpy as np

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.inference.rank import broadcast_aliased_flags, select_aliased_columns
from mpc.models.row_split.controller import FitOptions, NewtonController
from mpc.models.row_split.newton import FitState, reveal_to_sites
from mpc.models.row_split.site import Site
from mpc.models.row_split.terms import pack_triangle, unpack_triangle
from mpc.models.spec.distributions.base import Distribution
from mpc.models.spec.settings import MAX_COLUMNS
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.protocols.fixed_point import SharedFixedPoint
from mpc.protocols.reveal import broadcast_integers
from mpc.protocols.solve import invert_spd
from mpc.ring import Floats


class PooledGram:
    """The constructor drops the aliased columns from `site`, which is None at the dealer.

    `retained_indices` are the other columns, including any intercept. In the user's units,
    coefficient j has `term_norms[j]^2` times the variance of a controller's term j.
    """

    def __init__(self, sums: SecureSum, site: Site | None) -> None:
        self.sums, self.site = sums, site
        session, roles = sums.session, sums.session.roles
        local = site.column_count if site else 0
        (column_count,) = broadcast_integers(
            session, roles.label, local, 1, Disclosure.SIZES, roles.all_roles
        )
        if not 0 < column_count <= MAX_COLUMNS:
            raise InputError(f"a model needs 1 to {MAX_COLUMNS:,} columns, not {column_count:,}")
        local_triangle = pack_triangle(site.compute_gram()) if site else None
        triangle = sums.sum_to_shares((column_count * (column_count + 1) // 2,), local_triangle)
        self.retained_indices = list(range(column_count))
        self._gram_inverse = None
        if session.is_computing:
            self._gram_inverse = self._reduce_rank(unpack_triangle(triangle, column_count))
        aliased = [k for k in range(column_count) if k not in self.retained_indices]
        flags = broadcast_aliased_flags(session, aliased, column_count)
        if site:
            self.retained_indices = [k for k, is_aliased in enumerate(flags) if not is_aliased]
            if len(self.retained_indices) < column_count:
                site.retain_columns(self.retained_indices)
        self.column_count = len(self.retained_indices)
        to_terms = site.build_term_transform() if site else np.eye(self.column_count)
        self.term_norms: Floats = np.hypot.reduce(to_terms, axis=1, initial=0)
        self._to_terms = SharedFixedPoint.from_public(session, to_terms / self.term_norms[:, None])

    def create_fit_state(self, loss: Distribution, beta: Floats, options: FitOptions) -> FitState:
        controller = None
        if self._gram_inverse is not None:
            controller = NewtonController(options, self._to_terms, self._gram_inverse)
        return FitState(self.site, loss, beta, options, controller)

    def fit_constant(self) -> Floats:
        """Return the coefficients that best fit a column of ones, for a model without one."""
        site = self.site
        local = site.x.sum(axis=1) / site.scale / site.row_count if site else None
        means = self.sums.sum_to_shares((self.column_count,), local)
        solved = None if self._gram_inverse is None else self._gram_inverse @ means
        return reveal_to_sites(self.sums, solved, self.column_count, Disclosure.MOMENTS)

    def _reduce_rank(self, gram: SharedFixedPoint) -> SharedFixedPoint:
        """Remove aliased columns from `retained_indices`, and return the rest's inverse Gram."""
        while True:
            submatrix = gram[np.ix_(self.retained_indices, self.retained_indices)]
            ones = SharedFixedPoint.from_public(gram.session, np.ones(len(self.retained_indices)))
            if (gram_inverse := invert_spd(submatrix, ones)) is not None:
                return gram_inverse
            aliased = select_aliased_columns(gram, self.retained_indices, "some columns")
            self.retained_indices = [k for k in self.retained_indices if k not in aliased]
            if not self.retained_indices:
                raise InputError("every column of the model is zero")
