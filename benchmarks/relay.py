"""Slow links between members, as TCP relays on loopback that delay, pace and count bytes.

Each pair of members has one full-duplex link, which all of their connections share. Nothing is
lost, and TCP's slow start is not modelled.
"""

import queue
import socket
import threading
import time
from contextlib import suppress

_PIECE_BYTES = 1 << 15
_BUFFER_BYTES = 1 << 18  # What may wait for its turn on the wire, and in each socket.


class Direction:
    """One direction of a link."""

    def __init__(self, bytes_per_second, delay):
        self.bytes_per_second, self.delay = bytes_per_second, delay
        self._sent = []  # When each piece had left, and its size.
        self._free, self._lock = 0.0, threading.Lock()

    def count_bytes_since(self, moment):
        return sum(size for left, size in self._sent if left >= moment)

    def schedule_bytes(self, size):
        """Wait for room in the buffer, and give the time at which the bytes arrive."""
        with self._lock:
            self._free = left = max(self._free, time.monotonic()) + size / self.bytes_per_second
            self._sent.append((left, size))
        _sleep_until(left - _BUFFER_BYTES / self.bytes_per_second)
        return left + self.delay


class Network:
    """`directions` maps a sender and a receiver to their Direction."""

    def __init__(self, megabits, round_trip):
        self._link = megabits * 1e6 / 8, round_trip / 2
        self.directions, self._listeners = {}, []

    def open_route(self, caller, callee, port):
        """Return the port at which `caller` reaches the `callee` that listens on `port`."""
        there, back = (
            self.directions.setdefault(ends, Direction(*self._link))
            for ends in ((caller, callee), (callee, caller))
        )
        listener = _create_socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        self._listeners.append(listener)
        _start_thread(_accept_connections, listener, port, there, back)
        return listener.getsockname()[1]

    def close(self):
        """Stop accepting connections. An open one ends when either member closes it."""
        for listener in self._listeners:
            with listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _create_socket():
    made = socket.socket()
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        made.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_BYTES)
    return made


def _start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _sleep_until(moment):
    if (wait := moment - time.monotonic()) > 0:
        time.sleep(wait)


def _accept_connections(listener, *route):
    with suppress(OSError):
        while True:
            _start_thread(_relay_connection, listener.accept()[0], *route)


def _relay_connection(caller, port, there, back):
    with caller, _create_socket() as callee, suppress(OSError):
        time.sleep(there.delay + back.delay)  # TCP's handshake.
        callee.connect(("127.0.0.1", port))
        replies = _start_thread(_forward_bytes, callee, caller, back)
        _forward_bytes(caller, callee, there)
        replies.join()


def _forward_bytes(source, sink, direction):
    """A receiver that stops reading soon stops the sender, as TCP's window would."""
    room = _BUFFER_BYTES + 2 * direction.delay * direction.bytes_per_second
    in_flight, changed, buffered = queue.SimpleQueue(), threading.Condition(), 0

    def deliver_bytes():
        nonlocal buffered
        for due, data in iter(in_flight.get, None):
            _sleep_until(due)
            with suppress(OSError):  # The other direction finds that it has gone.
                sink.sendall(data)
            with changed:
                buffered -= len(data)
                changed.notify()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    delivery = _start_thread(deliver_bytes)
    with suppress(OSError):
        while data := source.recv(_PIECE_BYTES):
            with changed:
                while buffered >= room:
                    changed.wait()
                buffered += len(data)
            in_flight.put((direction.schedule_bytes(len(data)), data))
    in_flight.put(None)
    delivery.join()
