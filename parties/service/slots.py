"""The limit on the number of jobs that a daemon runs concurrently."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class JobSlots:
    """A FIFO semaphore whose waits can be cancelled."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._queue: list[object] = []
        self._changed = threading.Condition()

    @contextmanager
    def acquire_slot(self, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        """Wait for a slot or until `is_cancelled()`, which `notify_waiters` rechecks."""
        ticket = object()
        try:
            with self._changed:
                self._queue.append(ticket)
                self._changed.wait_for(
                    lambda: ticket in self._queue[: self._count] or is_cancelled()
                )
            yield
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def notify_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()
