"""A Channel over one stream of frames per ordered pair of roles. party.proto gives the framing.

An array is copied once when it is sent. One that fits in a frame is not copied when it is received.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc
import numpy as np
from numpy.typing import DTypeLike

from mpc.errors import PartyError
from mpc.ring import RingArray, Shape

CHUNK_BYTES = 1 << 21
_COALESCE_BYTES = 1 << 18  # Maximum frame of several chunks. Each chunk pins the whole frame.
_QUEUE_BYTES = 1 << 22  # A sender blocks when this many bytes are queued.
_WORD_BYTES = 8


class PeerLostError(PartyError):
    """The stream from or to `peer` ended, possibly as a consequence of another role's failure."""

    def __init__(
        self,
        peer: str,
        code: grpc.StatusCode | None = None,
        details: str = "",
        in_lane: bool = False,
    ) -> None:
        super().__init__(f"{peer} stopped")
        self.peer, self.code, self.details, self.in_lane = peer, code, details, in_lane

    def __reduce__(self) -> tuple[Any, ...]:
        return PeerLostError, (self.peer, self.code, self.details, self.in_lane)


def encode_header(step: str, size: int) -> bytes:
    """Return the header that precedes each chunk of an array of `size` bytes."""
    name = step.encode()
    padding = bytes(_WORD_BYTES - len(name) % _WORD_BYTES)
    return size.to_bytes(_WORD_BYTES, "little") + name + padding


class Outbox:
    """A bounded queue of the chunks to send to one peer."""

    def __init__(self, peer: str) -> None:
        self.peer, self.bytes_sent = peer, 0
        self._chunks: deque[bytes] = deque()
        self._queued_bytes = 0
        self._condition = threading.Condition(threading.Lock())
        self._finished = self._claimed = self._closed = False

    def enqueue_arrays(self, step: str, arrays: tuple[RingArray, ...]) -> None:
        chunks = []
        for array in arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            header = encode_header(step, len(data))
            for start in range(0, len(data) or 1, CHUNK_BYTES):
                payload = data[start : start + CHUNK_BYTES]
                chunks.append(b"".join((header, payload, bytes(-len(payload) % _WORD_BYTES))))
        size = sum(map(len, chunks))
        with self._condition:
            while self._queued_bytes >= _QUEUE_BYTES and not self._closed:
                self._condition.wait()
            if self._closed:
                raise PeerLostError(self.peer)
            self._chunks += chunks
            self._queued_bytes += size
            self.bytes_sent += size
            self._condition.notify_all()

    def claim_stream(self) -> bool:
        """Return True to the first caller only."""
        with self._condition:
            is_first, self._claimed = not self._claimed, True
        return is_first

    def iterate_frames(self) -> Iterator[bytes]:
        queue = self._chunks
        while True:
            with self._condition:
                while not (queue or self._finished or self._closed):
                    self._condition.wait()
                if not queue:
                    return
                chunks = [queue.popleft()]
                size = len(chunks[0])
                while queue and size + len(queue[0]) <= _COALESCE_BYTES:
                    chunks.append(queue.popleft())
                    size += len(chunks[-1])
                self._queued_bytes -= size
                self._condition.notify_all()
            yield b"".join(chunks)  # A single chunk is not copied.

    def finish_stream(self) -> None:
        """End the stream once the queue is empty."""
        with self._condition:
            self._finished = True
            self._condition.notify_all()

    def wait_until_drained(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._chunks)

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._chunks.clear()
            self._condition.notify_all()


class StreamChannel:
    """The Channel of one role in one job, or in one of its lanes."""

    def __init__(self, peers: Iterable[str]) -> None:
        self.outboxes = {peer: Outbox(peer) for peer in peers}
        self.is_finishing = False  # Once True, a peer may finish and disconnect.
        self._closed = False
        self._streams: dict[str, Iterator[bytes]] = {}
        self._unread = dict.fromkeys(self.outboxes, memoryview(b""))

    def open_streams(self, open_stream: Callable[[str], Iterator[bytes]]) -> None:
        """Call `open_stream`, which must not block, for each peer."""
        for peer in self.outboxes:
            self._streams[peer] = open_stream(peer)
        if self._closed:
            self.close()

    @property
    def bytes_sent(self) -> int:
        return sum(outbox.bytes_sent for outbox in self.outboxes.values())

    def send_arrays(self, peer: str, step: str, *arrays: RingArray) -> None:
        self.outboxes[peer].enqueue_arrays(step, arrays)

    def receive_array(self, peer: str, step: str, shape: Shape, dtype: DTypeLike) -> RingArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        data = self._read_chunk(peer, step, size, 0)
        if len(data) == size:
            return np.ndarray(shape, dtype, data)
        buffer, offset = np.empty(size, np.uint8), 0
        while True:
            buffer.data[offset : offset + len(data)] = data
            offset += len(data)
            if offset == size:
                return np.ndarray(shape, dtype, buffer)
            data = self._read_chunk(peer, step, size, offset)

    def finish_protocol(self) -> None:
        """Run the final barrier round, which returns only if every role has completed the job."""
        self.is_finishing = True
        for outbox in self.outboxes.values():
            outbox.enqueue_arrays("done", (np.empty(0, np.uint8),))
            outbox.finish_stream()
        for peer in self.outboxes:
            self.receive_array(peer, "done", (0,), np.uint8)
        for outbox in self.outboxes.values():
            outbox.wait_until_drained()

    def close(self) -> None:
        """Cancel every stream and wake any blocked job. This is thread-safe."""
        self._closed = True
        for outbox in self.outboxes.values():
            outbox.close()
        for stream in list(self._streams.values()):
            if hasattr(stream, "cancel"):
                stream.cancel()

    def release_streams(self) -> None:
        """Free the streams. Call this after `close`, once no thread reads them.

        gRPC frees a single-threaded stream and its connection only when all of its events have been
        consumed, and has no public call that consumes those of a cancelled stream.
        """
        stream: Any
        for stream in self._streams.values():
            while hasattr(stream, "_consume_next_event") and stream._state.due:
                stream._consume_next_event()

    def _read_chunk(self, peer: str, step: str, size: int, offset: int) -> memoryview:
        unread = self._unread[peer]
        try:
            unread = unread or memoryview(next(self._streams[peer]))
        except grpc.RpcError as error:
            raise PeerLostError(peer, error.code(), error.details() or "") from None
        except StopIteration:
            raise PeerLostError(peer) from None
        header = encode_header(step, size)
        end = len(header) + min(size - offset, CHUNK_BYTES)
        if unread[: len(header)] != header or len(unread) < end + -end % _WORD_BYTES:
            raise PartyError(
                f"{peer} violated the protocol: it did not send {size:,} bytes of {step!r}"
            )
        self._unread[peer] = unread[end + -end % _WORD_BYTES :]
        return unread[len(header) : end]
