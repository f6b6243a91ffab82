"""A daemon's client of its own Dask cluster, for one job."""

import asyncio
import pickle
import secrets
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count, cycle
from operator import methodcaller
from pathlib import Path
from typing import Any

import distributed

from mpc.errors import PartyError
from mpc.lane_runner import LaneResult, LaneTask, RowReader
from mpc.ring import RingArray
from parties.config import Dask
from parties.failure import format_worker_loss, log, wrap_scratch_errors
from parties.lanes import partitions, worker
from parties.wire import PROTOCOL

_HEARTBEAT_SECONDS = 0.5
_CONNECT_SECONDS = 10
_REPLY_TIMEOUT_SECONDS = 20
_STARTUP_SECONDS = 120  # A worker may have to import ssglm.
_SHUTDOWN_SECONDS = 3


class DaskCluster:
    """Calls Dask only from a private event loop, so that a failure cancels every wait."""

    def __init__(self, member: str, config: Dask) -> None:
        self._member, self._config = member, config
        self._no_scheduler = f"the Dask scheduler of {member} stopped or cannot be reached"
        self._worker_lost = format_worker_loss(member)
        self._client: Any = None
        self._directory: Path | None = None
        self._thread_counts: dict[str, int] = {}  # By worker.
        self._lanes: list[DaskRunner] = []
        self._failure: str | None = None
        self._closed, self._released = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def connect_workers(self) -> list[int]:
        """Return each worker's thread count."""
        with wrap_scratch_errors():
            root = self._config.get_member_directory(self._member)
            root.mkdir(0o700, exist_ok=True)
            self._directory = Path(tempfile.mkdtemp(dir=root))
        self._start_coroutine(self._connect_client()).result()
        return list(self._thread_counts.values())

    def create_runners(self, lane_count: int) -> list[DaskRunner]:
        """Assign `lane_count` lanes to the workers round-robin."""
        workers = cycle(sorted(self._thread_counts))
        self._lanes = [DaskRunner(self, next(workers)) for _ in range(lane_count)]
        self._start_coroutine(self._poll_forever(self._check_workers))
        self._start_coroutine(self._poll_forever(self._renew_leases))
        return self._lanes

    @property
    def bytes_sent(self) -> int:
        return sum(lane.bytes_sent for lane in self._lanes)

    def call_lane(
        self, lane: DaskRunner, method: Callable[..., Any], argument: object
    ) -> Future[Any]:
        """Call `method` on the lane's `WorkerLane`."""
        step = pickle.dumps(methodcaller(method.__name__, argument))
        return self._start_coroutine(self._submit_step(lane, next(lane.steps), step))

    def call_all_lanes(self, method: Callable[..., Any], arguments: Iterable[object]) -> list[Any]:
        """Call `method` on every lane concurrently, each with its entry of `arguments`."""
        pairs = zip(self._lanes, arguments, strict=True)
        futures = [self.call_lane(lane, method, argument) for lane, argument in pairs]
        return [future.result() for future in futures]

    def create_file_path(self) -> Path:
        if self._failure:
            raise PartyError(self._failure)
        assert self._directory
        return self._directory / f"{secrets.token_hex(8)}.parquet"

    def close(self) -> None:
        """Thread-safe and non-blocking."""
        message = f"{self._member} has ended the job"
        with suppress(RuntimeError):  # The event loop is already closed.
            self._loop.call_soon_threadsafe(self._record_failure, message)

    def release_resources(self) -> None:
        self.close()
        self._loop.call_soon_threadsafe(self._released.set)
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)
        self._thread.join()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._shut_down())

    async def _shut_down(self) -> None:
        """A lane that misses this notification closes when its lease expires."""
        await self._closed.wait()
        if self._client:
            workers = {lane.worker for lane in self._lanes}
            requests = [self._update_leases([address], ending=True) for address in workers]
            notification = asyncio.gather(*requests, return_exceptions=True)
            for operation in (notification, self._close_client()):
                with suppress(Exception):
                    await asyncio.wait_for(operation, _SHUTDOWN_SECONDS)
        await self._released.wait()

    async def _close_client(self) -> None:
        await self._client.close()

    def _start_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(self._run_until_closed(coroutine), self._loop)

    async def _run_until_closed[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        task, closed = asyncio.create_task(coroutine), asyncio.create_task(self._closed.wait())
        if not self._failure:
            await asyncio.wait([task, closed], return_when=asyncio.FIRST_COMPLETED)
        closed.cancel()
        if task.cancel():
            raise PartyError(self._failure)
        return task.result()

    def _record_failure(self, message: str) -> None:
        self._failure = self._failure or message
        self._closed.set()

    async def _await_reply[T](
        self, reply: Awaitable[T], timeout: float | None, error_message: str
    ) -> T:
        """Dask's error text may name this member's machines, so it goes to the private log."""
        try:
            return await asyncio.wait_for(reply, timeout)
        except Exception as error:
            message = error_message if self._client.status == "running" else self._no_scheduler
            if not self._failure:
                log.warning("%s", message, extra={"private": repr(error)})
            self._record_failure(message)
            raise PartyError(self._failure) from error

    async def _connect_client(self) -> None:
        config, member = self._config, self._member
        dask: Any = distributed
        security = config.ca and dask.Security(
            require_encryption=True,
            tls_ca_file=str(config.ca),
            tls_client_cert=str(config.certificate),
            tls_client_key=str(config.key),
        )
        self._client = dask.Client(
            config.scheduler,
            asynchronous=True,
            security=security,
            set_as_default=False,
            timeout=_CONNECT_SECONDS,
        )
        await self._await_reply(self._client, _REPLY_TIMEOUT_SECONDS, self._no_scheduler)
        self._thread_counts = await self._list_running_workers()
        if not self._thread_counts:
            raise PartyError(f"the Dask cluster of {member} has no worker")
        pending = self._client.run(
            worker.probe_worker,
            self._directory,
            workers=list(self._thread_counts),
            on_error="return",
        )
        replies = await self._await_reply(pending, _STARTUP_SECONDS, self._worker_lost)
        for reply in replies.values():
            if isinstance(reply, OSError):
                raise PartyError(self._worker_lost)
            if isinstance(reply, Exception) or reply[0] != PROTOCOL:
                raise PartyError(f"a Dask worker of {member} lacks its daemon's release of ssglm")
            if not reply[1]:
                raise PartyError(f"a Dask worker of {member} cannot read dask.scratch")

    async def _submit_step(self, lane: DaskRunner, step_index: int, step: bytes) -> Any:
        task = self._client.submit(
            worker.execute_step,
            *(self._member, lane.name, step_index, step),
            key=f"lane-{lane.name}-{step_index}",
            workers=[lane.worker],
            allow_other_workers=False,
            retries=0,
        )
        outcome, sent = pickle.loads(await self._await_reply(task, None, self._worker_lost))
        lane.bytes_sent = max(lane.bytes_sent, sent)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _poll_forever(self, check: Callable[[], Awaitable[None]]) -> None:
        while True:
            await check()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _list_running_workers(self) -> dict[str, int]:
        """Return the running workers' thread counts. A paused worker counts as lost."""
        pending = self._client.scheduler.ncores_running()
        threads: dict[str, int] = await self._await_reply(
            pending, _REPLY_TIMEOUT_SECONDS, self._no_scheduler
        )
        return threads

    async def _check_workers(self) -> None:
        if {lane.worker for lane in self._lanes} - (await self._list_running_workers()).keys():
            self._record_failure(self._worker_lost)

    async def _renew_leases(self) -> None:
        """Renew the leases. The scheduler would take minutes to detect an unreachable worker."""
        pending = self._update_leases({lane.worker for lane in self._lanes}, ending=False)
        replies = await self._await_reply(pending, _REPLY_TIMEOUT_SECONDS, self._worker_lost)
        for lane in self._lanes:
            lane.bytes_sent = max(lane.bytes_sent, replies[lane.worker].get(lane.name, 0))

    async def _update_leases(self, workers: Iterable[str], *, ending: bool) -> Any:
        names = [lane.name for lane in self._lanes]
        return await self._client.run(
            worker.renew_leases, names, ending=ending, workers=list(workers)
        )


class DaskRunner:
    """A lane that is pinned to one worker."""

    def __init__(self, cluster: DaskCluster, address: str) -> None:
        self.name, self.worker = secrets.token_hex(16), address
        self.steps, self.bytes_sent = count(), 0
        self._cluster = cluster

    def submit_task(self, task: LaneTask) -> Future[LaneResult]:
        return self._cluster.call_lane(self, worker.WorkerLane.run_task, task)

    def stage_reader(self, reader: RowReader[RingArray], chunk: slice) -> RowReader[RingArray]:
        return partitions.write_partition(self._cluster.create_file_path(), reader, chunk)
