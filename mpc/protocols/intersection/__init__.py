"""Private set intersection between any number of data parties. See docs/intersection.md."""

from mpc.protocols.intersection.hashing import hash_ids
from mpc.protocols.intersection.protocol import intersect_ids

__all__ = ["hash_ids", "intersect_ids"]
