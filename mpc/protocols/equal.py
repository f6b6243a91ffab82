"""Tests whether all parties hold the same digest, without revealing it."""

import numpy as np

from mpc.disclosure import Disclosure
from mpc.protocols.compare import compare_less_than, reduce_and
from mpc.protocols.inputs import share_input
from mpc.protocols.reveal import reveal_bits
from mpc.ring import Z128
from mpc.session import Session
from mpc.shared import concatenate

_DIGEST_BYTES = 15  # Leaves room for the sign of a difference.


def compare_id_digests(session: Session, digest: bytes | None) -> bool:
    """Opens one bit, to every role. Unequal digests pass with probability 2^-120."""
    local = None if digest is None else Z128.from_int(int.from_bytes(digest[:_DIGEST_BYTES]))
    first, *others = (share_input(session, p, Z128, (1,), local) for p in session.roles.parties)
    thresholds = np.concatenate([Z128.from_int(0), Z128.from_int(1)])
    is_less = compare_less_than(session, concatenate(others) - first, thresholds)
    equal = reduce_and(session, is_less[0] + is_less[1])
    return bool(reveal_bits(session, equal, Disclosure.SAME_IDS, session.roles.all_roles)[0])
