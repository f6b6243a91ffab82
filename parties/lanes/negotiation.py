"""Negotiation of a job's lane count. Each member sends a LaneRequest in the job's handshake."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mpc.channel import Channel
from mpc.ring import RingArray
from parties.config import MAX_LANES
from parties.member import MemberContext

MIN_DEFAULT_LANES = 4  # Even on one core, chunks in flight hide the latency of a slow link.


class LaneRequest(NamedTuple):
    lane_count: int
    max_lanes: int
    on_dask: bool

    @classmethod
    def from_member(cls, member: MemberContext, *, has_dealer: bool) -> LaneRequest:
        """The default with no dealer is 1: each lane needs its own keys, and SEAL holds the GIL."""
        default = min(max(_count_cores(), MIN_DEFAULT_LANES), MAX_LANES) if has_dealer else 1
        if member.limits.lanes:
            return cls(member.limits.lanes, member.limits.lanes, bool(member.dask))
        return cls(default, MAX_LANES, bool(member.dask))

    @classmethod
    def receive_from(cls, channel: Channel, peer: str, step: str) -> LaneRequest:
        lane_count, max_lanes, on_dask = channel.receive_array(peer, step, (3,), np.uint8).tolist()
        return cls(lane_count, max_lanes, bool(on_dask))

    def scale_to_workers(self, threads: Sequence[int]) -> LaneRequest:
        """Request a lane per worker thread, equally many per worker, up to `limits.lanes`."""
        per_worker = -(-max(sum(threads), MIN_DEFAULT_LANES) // len(threads))
        return self._replace(lane_count=min(per_worker * len(threads), self.max_lanes))

    @property
    def elements(self) -> RingArray:
        return np.array(self, np.uint8)


def negotiate_lane_count(requests: Collection[LaneRequest], chunk_count: int) -> int:
    """Return the largest requested count, capped by `chunk_count` and every member's limit."""
    requested = max(request.lane_count for request in requests)
    limit = min(request.max_lanes for request in requests)
    return max(1, min(requested, chunk_count, MAX_LANES, limit))


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
