"""Batches the messages of independent protocols into common communication rounds.

A protocol is a generator that yields its message for a round and receives the other holder's. Each
round of a session's RoundScheduler carries the next message of every active protocol. Nothing runs
in the background: call order determines execution order, which is therefore identical at all roles
that schedule, and wait for, the same tasks.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from mpc.ring import RingArray, Shape


class RoundMessage(NamedTuple):
    """One holder's message. The peer's arrays have `shapes`, by default those of `arrays`."""

    step: str
    arrays: Sequence[RingArray]
    shapes: Sequence[Shape] | None = None


type ProtocolCoroutine[T] = Generator[RoundMessage, list[RingArray], T]


class Deferred[T]:
    """A result whose `value` is set once `pending_count` reaches 0."""

    __slots__ = "dependents", "pending_count", "value"
    value: T

    def __init__(self, pending_count: int) -> None:
        self.pending_count = pending_count  # Unresolved inputs, plus 1 for the task itself.
        self.dependents: list[_ScheduledTask] = []


def create_resolved[T](value: T) -> Deferred[T]:
    result: Deferred[T] = Deferred(0)
    result.value = value
    return result


class _ScheduledTask(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[Deferred[Any]]
    result: Deferred[Any]


type _Resumable = tuple[ProtocolCoroutine[Any], Deferred[Any], list[RingArray]]


class RoundScheduler:
    def __init__(self, exchange: Callable[[Sequence[RoundMessage]], list[list[RingArray]]]) -> None:
        """`exchange` sends any number of messages in one round and returns the replies."""
        self._exchange = exchange
        self._ready: deque[_ScheduledTask] = deque()
        self._waiting: list[tuple[RoundMessage, ProtocolCoroutine[Any], Deferred[Any]]] = []
        self._is_running = False

    def schedule_task(self, function: Callable[..., Any], *inputs: Deferred[Any]) -> Deferred[Any]:
        """Call `function`, a protocol or a plain function, once all `inputs` are resolved."""
        pending_inputs = [x for x in inputs if x.pending_count]
        task = _ScheduledTask(function, inputs, Deferred(len(pending_inputs) + 1))
        for x in pending_inputs:
            x.dependents.append(task)
        if not pending_inputs:
            self._ready.append(task)
            self._run_ready_tasks([])
        return task.result

    def run_task[T](
        self, function: Callable[..., ProtocolCoroutine[T]], *inputs: Deferred[Any]
    ) -> T:
        result: Deferred[T] = self.schedule_task(function, *inputs)
        return self.wait_for(result)

    def wait_for[T](self, result: Deferred[T]) -> T:
        """Run rounds until `result` is resolved. Other protocols advance in the same rounds."""
        while result.pending_count:
            self._run_ready_tasks(self._run_round())
        return result.value

    def _run_round(self) -> list[_Resumable]:
        """Return each protocol with its reply. Messages may be large, so none is retained."""
        waiting, self._waiting = self._waiting, []
        replies = self._exchange([message for message, _, _ in waiting])
        return [(*w[1:], reply) for w, reply in zip(waiting, replies, strict=True)]

    def _run_ready_tasks(self, resumable: list[_Resumable]) -> None:
        """Resume the `resumable` protocols, then run every task that needs no further round."""
        assert not self._is_running, "call a nested protocol with `yield from other.coroutine(...)`"
        self._is_running = True
        while resumable:
            self._resume_coroutine(*resumable.pop(0))
        while self._ready:
            function, inputs, result = self._ready.popleft()
            outcome = function(*[x.value for x in inputs])
            if isinstance(outcome, Generator):
                self._resume_coroutine(outcome, result, None)
            else:
                self._resolve_result(result, outcome)
        self._is_running = False

    def _resume_coroutine(
        self, coroutine: ProtocolCoroutine[Any], result: Deferred[Any], reply: Any
    ) -> None:
        try:
            self._waiting.append((coroutine.send(reply), coroutine, result))
        except StopIteration as stop:
            self._resolve_result(result, stop.value)

    def _resolve_result[T](self, result: Deferred[T], value: T) -> None:
        result.value, result.pending_count = value, 0
        for task in result.dependents:
            task.result.pending_count -= 1
            if task.result.pending_count == 1:
                self._ready.append(task)
        result.dependents.clear()
