"""The flags that a model shard records, opened from the shares released to the analyst."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mpc.disclosure import Disclosure
from mpc.protocols.reveal import broadcast_integers, reveal_bits
from mpc.ring import BITS
from mpc.session import Session


def open_column_split_flags(
    session: Session, local_count: int, fit_count: int, recipients: Sequence[str]
) -> NDArray[np.bool_]:
    """Return the flags of this party's `local_count` columns. Every data party calls it.

    Opens: to each of `recipients`, the flags of its own columns only.
    """
    parties, local_flags = session.roles.parties, np.zeros(local_count, bool)
    column_counts = [
        broadcast_integers(session, p, local_count, 1, Disclosure.SIZES, parties)[0]
        for p in parties
    ]
    for index, party in enumerate(parties):
        if party in recipients:
            columns = slice(sum(column_counts[:index]), sum(column_counts[: index + 1]))
            flags = _open_flags(session, (fit_count, sum(column_counts)), columns, [party])
            local_flags = flags if party == session.role else local_flags
    return local_flags


def open_row_split_flags(session: Session, column_count: int, fit_count: int) -> NDArray[np.bool_]:
    """Open all flags to the sites, since each owns every term. Every site calls it."""
    return _open_flags(session, (fit_count, column_count), slice(None), session.roles.parties)


def _open_flags(
    session: Session, shape: tuple[int, int], columns: slice, recipients: Sequence[str]
) -> NDArray[np.bool_]:
    """Return whether each of `columns` is flagged in any fit. `shape` is (fits, all columns)."""
    flags = session.zeros(BITS, shape)
    if session.holder is not None:
        flags = flags.with_elements(session.analyst_shares[Disclosure.FLAGGED].reshape(shape))
    opened: NDArray[np.bool_] = reveal_bits(
        session, flags[:, columns], Disclosure.OWN_FLAGS, recipients
    ).any(0)
    return opened
