"""A daemon's queued and running jobs, and those that ended most recently."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mpc.errors import InputError, PolicyError
from parties.service.execution import JobExecution
from parties.storage.archive import MAX_ARCHIVED_JOBS


class JobRegistry:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._jobs: dict[bytes, JobExecution] = {}
        self._submitted_ids: deque[bytes] = deque(maxlen=MAX_ARCHIVED_JOBS)
        self._changed = threading.Condition()

    @contextmanager
    def track_submission(self, job_id: bytes) -> Iterator[None]:
        """Release the peers that wait for `job_id` when the block exits, even if it was refused."""
        try:
            yield
        finally:
            with self._changed:
                self._submitted_ids.append(job_id)
                self._changed.notify_all()

    def start_job(self, execution: JobExecution) -> None:
        with self._changed:
            if execution.job.id in self._jobs:
                raise InputError("a job with this ID has already been sent")
            ended = [key for key, job in self._jobs.items() if job.outcome is not None]
            if len(self._jobs) - len(ended) >= self._capacity:
                raise PolicyError(
                    f"it already has {self._capacity} jobs running or queued"
                    " (limits.running_jobs + limits.queued_jobs)"
                )
            for key in ended[: max(0, len(ended) + 1 - MAX_ARCHIVED_JOBS)]:
                del self._jobs[key]
            self._jobs[execution.job.id] = execution
            execution.start_threads()

    def list_jobs(self) -> list[JobExecution]:
        with self._changed:
            return list(self._jobs.values())

    def get_job(self, job_id: bytes) -> JobExecution | None:
        return self._jobs.get(job_id)

    def wait_for_job(
        self, job_id: bytes, timeout: float, is_active: Callable[[], bool]
    ) -> JobExecution | None:
        """Wait for `job_id`, which peers may get first. `notify_waiters` rechecks `is_active`."""
        with self._changed:
            self._changed.wait_for(
                lambda: job_id in self._jobs or job_id in self._submitted_ids or not is_active(),
                timeout,
            )
            return self._jobs.get(job_id)

    def notify_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()
