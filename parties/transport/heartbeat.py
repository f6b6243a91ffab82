"""Detects a paused or disconnected peer, on connections that carry no job data.

On a data connection, a keepalive's reply queues behind megabytes of frames, so a short timeout
there would also abort a job on a slow link.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import grpc

from parties.transport.peers import PeerConnections
from parties.transport.stream_channel import PeerLostError
from parties.transport.streams import StreamingStub
from parties.wire.v1.party_pb2 import Empty

_INTERVAL_SECONDS = 1.0


def monitor_peers(
    peers: PeerConnections,
    names: Iterable[str],
    stop_event: threading.Event,
    on_lost: Callable[[PeerLostError], None],
) -> None:
    """Ping each of `names` until `stop_event` is set. A job shorter than the interval sends none.

    A ping has no deadline, as a peer's Python threads may be busy. It fails when gRPC's keepalive,
    which needs no Python thread, times out.
    """
    if stop_event.wait(_INTERVAL_SECONDS):
        return
    with ExitStack() as channels:
        stubs = {
            name: StreamingStub(channels.enter_context(peers.open_channel(name))) for name in names
        }
        calls = {name: stub.Ping.future(Empty()) for name, stub in stubs.items()}
        while not stop_event.wait(_INTERVAL_SECONDS):
            for name, call in calls.items():
                if call.done():
                    if call.code() is grpc.StatusCode.UNAVAILABLE:
                        on_lost(PeerLostError(name, call.code()))
                    calls[name] = stubs[name].Ping.future(Empty())
