"""Code that runs on a member's Dask workers. It unpickles only data from that member's daemon."""

import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import distributed

from mpc.errors import PartyError, SsglmError
from mpc.lane_runner import LaneResult, LaneTask
from mpc.roles import Roles
from parties.config import Timeouts
from parties.lanes.direct import LaneConnection, LaneListener
from parties.lanes.endpoints import LaneEndpoint, create_lane_identity
from parties.lanes.spill import SpillStore
from parties.lanes.threads import ThreadRunner
from parties.placement import list_lane_peers
from parties.transport.stream_channel import StreamChannel
from parties.transport.tls import Credentials
from parties.wire import PROTOCOL

LEASE_SECONDS = 60.0  # A lane whose daemon is silent for this long closes itself.

_lanes: dict[str, WorkerLane] = {}
_lock = threading.Lock()


class WorkerError(Exception):
    """Its message is a traceback, for the private log."""


class WorkerConfig(NamedTuple):
    job: bytes
    role: str
    roles: Roles
    budget: int
    ports: range
    timeouts: Timeouts


class WorkerLane:
    """The daemon calls `create_identity`, `start_listener`, `connect_peers`, then `run_task`."""

    def __init__(self, name: str) -> None:
        self.steps, self.links = 0, StreamChannel(())
        self.renewed, self.is_closing = threading.Event(), False
        self._job: bytes | None = None
        self._connections: list[LaneConnection] = []
        self._listener: LaneListener | None = None
        self._runner: ThreadRunner | None = None
        self._open_lock = threading.Lock()
        threading.Thread(target=self._monitor_lease, args=[name], daemon=True).start()

    def create_identity(self, config: WorkerConfig) -> str:
        """Create the lane's key, which never leaves this process, and return its certificate."""
        self._config, role = config, config.role
        self.links = StreamChannel(list_lane_peers(role, config.roles))
        key, certificate = create_lane_identity(role)
        self._credentials = Credentials(role, key, {role: certificate}, config.timeouts)
        scratch = Path(distributed.get_worker().local_directory)
        with _lock:
            spills = (lane._spill for lane in _lanes.values() if lane._job == config.job)
            self._spill: SpillStore = next(spills, None) or SpillStore(config.budget, scratch)
            self._job = config.job
        return certificate

    def start_listener(self, certificates: Mapping[str, str]) -> str:
        """Return the address for peers, which behind NAT differs from the worker's own."""
        public_host, worker_ip = os.environ.get("SSGLM_LANE_HOST"), distributed.get_worker().ip
        with self._open_lock:
            self._require_open()
            self._listener = LaneListener(self._credentials, self.links, certificates)
            bind_host = "[::]" if public_host else _format_host(worker_ip)
            port = self._listener.bind_port(bind_host, self._config.ports)
        return f"{_format_host(public_host or worker_ip)}:{port}"

    def connect_peers(self, lane_endpoints: Mapping[str, LaneEndpoint]) -> None:
        """A peer that is not in `lane_endpoints` is a daemon, which pushes its frames."""
        _, role, roles, *_ = self._config

        def pull_frames(peer: str) -> Iterator[bytes]:
            assert self._listener
            if peer not in lane_endpoints:
                return self._listener.inboxes[peer]
            connection = LaneConnection(self._credentials, role, peer, lane_endpoints[peer])
            self._connections.append(connection)
            return connection.pull_frames()

        with self._open_lock:
            self._require_open()
            self.links.open_streams(pull_frames)
            self._runner = ThreadRunner(role, roles, self.links, self._spill.store_array)

    def run_task(self, task: LaneTask) -> LaneResult:
        assert self._runner
        return self._runner.submit_task(task).result()

    def _require_open(self) -> None:
        if self.is_closing:
            raise PartyError("the lane has closed")

    def _monitor_lease(self, name: str) -> None:
        while self.renewed.wait(LEASE_SECONDS):
            self.renewed.clear()
            if self.is_closing:
                break
        with self._open_lock:
            self.is_closing = True
        self.links.close()
        if self._listener:
            self._listener.close()
        if self._runner:
            self._runner.join_thread()
        self.links.release_streams()
        for connection in self._connections:
            connection.close()
        with _lock:
            del _lanes[name]
            if self._job and all(lane._job != self._job for lane in _lanes.values()):
                self._spill.close()


def execute_step(member: str, name: str, step_index: int, step: bytes) -> bytes:
    """Run a lane's step, the only kind of Dask task. Return its result and the bytes sent, pickled.

    A repeated step would reuse its masks, so only the next `step_index` is accepted. An error is
    returned, not raised, or the worker and the scheduler would log the values that it quotes.
    """
    # Free the worker's slot: this task waits for peers, which may wait for our other lanes.
    distributed.secede()  # type: ignore[no-untyped-call]
    try:
        with _lock:
            if step_index == 0 and name not in _lanes:
                _lanes[name] = WorkerLane(name)
            lane = _lanes.get(name)
            if lane is None or lane.is_closing or lane.steps != step_index:
                raise PartyError(f"a Dask worker of {member} refused to run a task again")
            lane.steps += 1
        function: Callable[[WorkerLane], Any] = pickle.loads(step)
        return pickle.dumps((function(lane), lane.links.bytes_sent))
    except (SsglmError, MemoryError) as error:
        return pickle.dumps((error, 0))
    except Exception:
        return pickle.dumps((WorkerError(traceback.format_exc()), 0))


def renew_leases(names: Sequence[str], *, ending: bool = False) -> dict[str, int]:
    """Renew or end the leases of this worker's lanes in `names`. Return each one's bytes sent."""
    local_lanes = {name: lane for name in names if (lane := _lanes.get(name))}
    for lane in local_lanes.values():
        lane.is_closing |= ending
        lane.renewed.set()
    return {name: lane.links.bytes_sent for name, lane in local_lanes.items()}


def probe_worker(directory: Path) -> tuple[int, bool]:
    """Return this worker's PROTOCOL, and whether it can read the daemon's `directory`."""
    return PROTOCOL, os.access(directory, os.R_OK | os.X_OK)


def _format_host(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host
