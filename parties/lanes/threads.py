"""A lane in a thread of its own, in a daemon or in a Dask worker."""

from concurrent.futures import Future, ThreadPoolExecutor

from mpc.channel import Channel
from mpc.correlations import create_provider
from mpc.lane_runner import LaneResult, LaneTask, RowReader
from mpc.lanes import ArrayStore, Lane
from mpc.ring import RingArray
from mpc.roles import Roles
from mpc.session import Session
from parties.transport.stream_channel import PeerLostError


class ThreadRunner:
    """The constructor starts the lane's seed exchange, and does not wait for it."""

    def __init__(self, role: str, roles: Roles, channel: Channel, array_store: ArrayStore) -> None:
        def create_lane() -> Lane:
            provider = create_provider(role, roles, channel)
            return Lane(Session(role, roles, channel, provider), array_store)

        self._thread = ThreadPoolExecutor(1, "lane")
        self._lane = self._thread.submit(create_lane)

    def submit_task(self, task: LaneTask) -> Future[LaneResult]:
        return self._thread.submit(self._run_task, task)

    def stage_reader(self, reader: RowReader[RingArray], chunk: slice) -> RowReader[RingArray]:
        return reader

    def join_thread(self) -> None:
        """Call this after closing the channel, which aborts any running task."""
        self._thread.shutdown()
        if not self._lane.exception():
            self._lane.result().readers.clear()

    def _run_task(self, task: LaneTask) -> LaneResult:
        try:
            return self._lane.result().run_task(task)
        except PeerLostError as error:
            error.in_lane = True
            raise
