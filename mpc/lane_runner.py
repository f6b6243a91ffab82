"""The messages between a role and one of its lanes, and the interface that transports them."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from mpc.ring import RingArray

type RowReader[T] = Callable[[slice], T]  # Reads a row range, along the last axis.


class LaneTask(NamedTuple):
    """A lane drops `expired_keys`, adds `new_readers`, then calls `function` on each chunk."""

    expired_keys: list[int]
    new_readers: dict[tuple[int, int], RowReader[RingArray]]  # By (key, chunk index).
    function: Callable[..., Any]  # Takes a ChunkContext, which exists only inside the lane.
    chunks: list[tuple[int, slice]]  # (chunk index, rows within that chunk).


class LaneResult(NamedTuple):
    results: list[Any]
    round_count: int


class LaneRunner(Protocol):
    """Submits tasks to one Lane, which runs each exactly once, in order."""

    def submit_task(self, task: LaneTask) -> Future[LaneResult]: ...

    def stage_reader(self, reader: RowReader[RingArray], chunk: slice) -> RowReader[RingArray]:
        """Return an equivalent of `reader` for `chunk` that is usable at the lane's location.

        Its arrays have one or two axes. The lane may read any rows of `chunk`, repeatedly.
        """
