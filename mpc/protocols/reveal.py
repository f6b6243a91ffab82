"""The functions through which an unmasked value leaves a role. Each records its disclosure."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpc.disclosure import ANALYST, Disclosure
from mpc.ring import BITS, RingArray
from mpc.session import Session
from mpc.shared import Shared


def reveal_shares(
    session: Session, x: Shared, disclosure: Disclosure, recipients: Sequence[str]
) -> RingArray | None:
    """Open `x` to `recipients`; other roles get None. The analyst's shares go in the job's result.

    The shares are first re-randomised with a pad that only the holders know, so they reveal only
    their sum, even to someone who knows every mask. The dealer never gets a share: the label party,
    which must then also be in `recipients`, sends it the sum.
    """
    roles, step = session.roles, disclosure.wire_name
    x = session.ledger.release(disclosure, recipients, x)
    if session.role == roles.dealer:
        if session.role not in recipients:
            return None
        return session.channel.receive_array(roles.label, step, x.shape, x.ring.dtype)
    shares = []
    if session.holder is not None:
        session.round_count += 1
        pad = session.draw_pad(roles.holders[1], x.ring, x.shape)
        shares.append((x.ring.subtract if session.holder else x.ring.add)(x.elements, pad))
        for recipient in recipients:
            if recipient == ANALYST:
                session.analyst_shares[disclosure] = shares[0]
            elif recipient not in (session.role, roles.dealer):
                session.channel.send_arrays(recipient, step, shares[0])
    if session.role not in recipients:
        return None
    for holder in roles.holders:
        if holder != session.role:
            shares.append(session.channel.receive_array(holder, step, x.shape, x.ring.dtype))
    value = x.ring.add(*shares)
    if session.role == roles.label and roles.dealer and roles.dealer in recipients:
        session.channel.send_arrays(roles.dealer, step, value)
    return value


def reveal_bits(
    session: Session, bits: Shared, disclosure: Disclosure, recipients: Sequence[str]
) -> NDArray[np.bool_]:
    """Open secret bits. A role that is not in `recipients` gets False for each."""
    opened = reveal_shares(session, bits, disclosure, recipients)
    return np.zeros(bits.shape, bool) if opened is None else opened.astype(bool)


def reveal_decisions(session: Session, tests: Shared) -> list[bool]:
    """Open loop decisions to the computing roles. `tests` are bits, or from `compute_masked_or`.

    The label party sends the dealer only the Boolean outcomes.
    """
    roles, disclosure = session.roles, Disclosure.DECISIONS
    tests = session.ledger.release(disclosure, roles.computing_roles, tests)
    failures = tests + 1 if tests.ring is BITS else tests
    opened = reveal_shares(session, failures, disclosure, roles.holders)
    outcomes = np.zeros(tests.shape, bool) if opened is None else opened == 0
    if session.role == roles.dealer:
        outcomes = session.channel.receive_array(
            roles.label, disclosure.wire_name, tests.shape, bool
        )
    elif session.role == roles.label and roles.dealer:
        session.channel.send_arrays(roles.dealer, disclosure.wire_name, outcomes)
    return [bool(outcome) for outcome in outcomes]


def broadcast_integers(
    session: Session,
    sender: str,
    values: ArrayLike,
    count: int,
    disclosure: Disclosure,
    recipients: Sequence[str],
) -> list[int]:
    """Send `count` plaintext integers from `sender` to `recipients`. Other roles get zeros."""
    values = session.ledger.release(disclosure, recipients, values)
    elements = np.zeros(count, np.int64)
    if session.role == sender:
        elements[:] = values
        for recipient in recipients:
            if recipient != sender:
                session.channel.send_arrays(recipient, disclosure.wire_name, elements)
    elif session.role in recipients:
        elements = session.channel.receive_array(sender, disclosure.wire_name, (count,), np.int64)
    return [int(element) for element in elements]


def broadcast_counts(session: Session, senders: Sequence[str], local_count: int) -> dict[str, int]:
    """Broadcast each sender's `local_count`. Each sends before it receives, to save round trips."""
    recipients = session.roles.all_roles
    counts = {
        sender: broadcast_integers(session, sender, local_count, 1, Disclosure.SIZES, recipients)[0]
        for sender in sorted(senders, key=lambda sender: sender != session.role)
    }
    return {sender: counts[sender] for sender in senders}
