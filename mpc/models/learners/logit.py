"""Logistic regression as a subroutine of other methods, using the row-split Newton loop."""

from dataclasses import dataclass

import numpy as np

from mpc.disclosure import Disclosure
from mpc.errors import InputError
from mpc.models.row_split.controller import FitOptions
from mpc.models.row_split.gram import PooledGram
from mpc.models.row_split.newton import FitState, reveal_to_sites, run_newton_loop, run_round
from mpc.models.row_split.sample import SiteRows
from mpc.models.row_split.site import Site
from mpc.models.spec.distributions.bernoulli import Bernoulli
from mpc.models.spec.settings import Settings
from mpc.models.spec.stop import Stop
from mpc.protocols.aggregation.secure_sum import SecureSum
from mpc.protocols.reveal import reveal_bits
from mpc.ring import BITS, Floats


@dataclass(frozen=True)
class LogitFit:
    """The intercept comes first. Aliased coefficients are 0, and unknown `std_errors` are NaN."""

    coefficients: Floats
    std_errors: Floats
    stop: Stop


def create_site_rows(columns: Floats, y: Floats, weights: Floats | None = None) -> SiteRows:
    """Return rows without offsets. `columns` has the shape (column_count, row_count)."""
    terms = tuple(f"derived column {k + 1}" for k in range(len(columns)))
    weights = np.ones(len(y)) if weights is None else weights
    return SiteRows(y, np.zeros(len(y)), weights, columns=columns, terms=terms)


def require_binary_response(sums: SecureSum, rows: SiteRows) -> None:
    y = rows.y
    rows.reject_values((y != 0) & (y != 1), "neither 0 nor 1")
    require_both_classes(sums, y, f"the response {rows.names[0]} has the same value in all rows")


def require_both_classes(sums: SecureSum, y: Floats, message: str) -> None:
    if not sums.compute_or([(y == 0).any(), (y == 1).any()], Disclosure.MOMENTS).all():
        raise InputError(message)


def fit_logit(
    sums: SecureSum, rows: SiteRows, l2: float = 0.0, initial_beta: Floats | None = None
) -> LogitFit:
    """Fit from `initial_beta`, if given. Sandwich standard errors require `l2` (glum's alpha) = 0.

    Opens: the same as a row-split GLM, but the standard errors go to the sites.
    """
    site = Site(sums, Settings(Bernoulli.name, l2=l2), rows, intercept=True)
    gram, state, errors = _run_fit(sums, site, penalised=l2 > 0, initial_beta=initial_beta)
    estimates = np.full((2, 1 + len(rows.columns)), [[0], [np.nan]])
    estimates[0, gram.retained_indices] = site.build_term_transform() @ state.beta
    estimates[1, gram.retained_indices] = errors * gram.term_norms * site.unit
    assert state.stop
    return LogitFit(estimates[0], estimates[1], state.stop)


def fit_approximate_logit(
    sums: SecureSum, rows: SiteRows | None, l2: float, round_count: int
) -> Floats:
    """Return unverified coefficients after `round_count` rounds. The dealer passes no `rows`."""
    site = Site(sums, Settings(Bernoulli.name, l2=l2), rows, intercept=True) if rows else None
    gram, state = _start_fit(sums, site, FitOptions())
    while state.stop is None and len(state.history) < round_count:
        run_round(sums, [state])
    if rows is None or site is None:
        return np.zeros(0)
    estimates = np.zeros(1 + len(rows.columns))
    estimates[gram.retained_indices] = site.build_term_transform() @ state.beta
    return estimates


def deal_logit(sums: SecureSum, *, penalised: bool) -> None:
    """Run the dealer's role in `fit_logit`."""
    _run_fit(sums, None, penalised=penalised)


def _start_fit(
    sums: SecureSum, site: Site | None, options: FitOptions, initial_beta: Floats | None = None
) -> tuple[PooledGram, FitState]:
    gram = PooledGram(sums, site)
    start: Floats = np.zeros(gram.column_count)
    start[0] = site.null.intercept if site else 0
    if site and initial_beta is not None:
        start = np.linalg.solve(site.build_term_transform(), initial_beta[gram.retained_indices])
    return gram, gram.create_fit_state(Bernoulli(), start, options)


def _run_fit(
    sums: SecureSum, site: Site | None, *, penalised: bool, initial_beta: Floats | None = None
) -> tuple[PooledGram, FitState, Floats]:
    session, unpenalised = sums.session, not penalised
    options = FitOptions(sandwich=unpenalised, separable=unpenalised, binary=unpenalised)
    gram, state = _start_fit(sums, site, options, initial_beta)
    errors = np.full(gram.column_count, np.nan)
    run_newton_loop(sums, [state])
    if unpenalised and state.stop is Stop.CONVERGED:
        controller = state.controller
        shared_variances = controller.variances if controller else None
        variances = reveal_to_sites(sums, shared_variances, gram.column_count, Disclosure.VARIANCES)
        flags = controller.flags if controller else session.zeros(BITS, (gram.column_count,))
        precise = ~reveal_bits(session, flags, Disclosure.FLAGGED, sums.sites)
        errors[precise] = np.sqrt(np.abs(variances[precise]))
    return gram, state, errors
