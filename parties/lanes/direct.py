"""Direct streams to a lane on a Dask worker, under mutual TLS with pinned certificates.

A worker never calls a daemon, whose port accepts only members' own keys. So a lane in a daemon both
pulls from the worker and pushes to it, while two workers each pull.
"""

import random
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import grpc

from mpc.errors import PartyError
from parties.lanes.endpoints import LaneEndpoint
from parties.transport.stream_channel import Outbox, StreamChannel
from parties.transport.streams import StreamingStub, register_stream_handlers
from parties.transport.tls import Credentials
from parties.wire.v1.party_pb2 import LinkRequest

Context = grpc.ServicerContext


class LaneConnection:
    """A connection from `role`, in one lane, to the same lane of `peer`."""

    def __init__(
        self, credentials: Credentials, role: str, peer: str, endpoint: LaneEndpoint
    ) -> None:
        certificate = credentials.certificates[credentials.name]
        pinned = replace(
            credentials, name=role, certificates={role: certificate, peer: endpoint.certificate}
        )
        self._role, self._peer = role, peer
        self._channel = pinned.open_channel(peer, endpoint.address, bulk=True)
        self._stub = StreamingStub(self._channel)

    def pull_frames(self) -> Iterator[bytes]:
        return self._stub.Pull(LinkRequest(sender=self._peer, receiver=self._role))

    def push_frames(self, outbox: Outbox, on_disconnect: Callable[[], None]) -> None:
        request = LinkRequest(sender=self._role, receiver=self._peer).SerializeToString()
        self._pushing = self._stub.Push.future(chain([request], outbox.iterate_frames()))
        self._pushing.add_done_callback(lambda _: on_disconnect())

    def close(self) -> None:
        """Requires: the pulled stream has been released."""
        self._channel.close()


class Inbox:
    """The frames that a peer pushes."""

    def __init__(self) -> None:
        self._frames: Iterator[bytes] = iter(())
        self._once = threading.Lock()
        self._started = threading.Event()
        self._finished = threading.Event()

    def accept_frames(self, frames: Iterator[bytes], context: Context) -> None:
        """Accept `frames` from the first caller only, and block until the stream ends."""
        if self._once.acquire(blocking=False):
            self._frames = frames
            self._started.set()
            if context.add_callback(self._finished.set):
                self._finished.wait()

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        self._started.wait()
        try:
            return next(self._frames)
        except grpc.RpcError:
            raise StopIteration from None

    def cancel(self) -> None:
        self._started.set()


class LaneListener:
    """One lane's server. Each peer may open its own stream once."""

    def __init__(
        self, credentials: Credentials, links: StreamChannel, certificates: Mapping[str, str]
    ) -> None:
        """`certificates` has the certificate that each peer must present."""
        self._credentials, self._links, self._certificates = credentials, links, certificates
        self.inboxes = {peer: Inbox() for peer in certificates}
        threads = 2 * len(certificates) + 2
        self._pool = ThreadPoolExecutor(threads)
        self._server = grpc.server(
            self._pool, options=credentials.get_server_options(), maximum_concurrent_rpcs=threads
        )
        register_stream_handlers(self._server, self._serve_pull, self._serve_push)

    def bind_port(self, host: str, ports: range) -> int:
        certificates = {**self._certificates, **self._credentials.certificates}
        pinned = replace(self._credentials, certificates=certificates)
        for port in random.sample(ports, len(ports)):
            try:
                self._server.add_secure_port(f"{host}:{port}", pinned.create_server_credentials())
            except RuntimeError:
                continue
            self._server.start()
            return port
        raise PartyError(f"a Dask worker of {pinned.name} has no free port in dask.ports")

    def close(self) -> None:
        self._server.stop(0).wait()
        self._pool.shutdown()

    def _serve_pull(self, request: LinkRequest, context: Context) -> Iterator[bytes]:
        self._authenticate_peer(request.receiver, context)
        outbox = self._links.outboxes[request.receiver]
        if not outbox.claim_stream():
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "this lane's stream is already in use")
        if not context.add_callback(outbox.close):
            outbox.close()
        return outbox.iterate_frames()

    def _serve_push(self, frames: Iterator[bytes], context: Context) -> bytes:
        sender = LinkRequest.FromString(next(frames, b"")).sender
        self._authenticate_peer(sender, context)
        self.inboxes[sender].accept_frames(frames, context)
        return b""

    def _authenticate_peer(self, peer: str, context: Context) -> None:
        expected = {peer: self._certificates[peer]} if peer in self._certificates else {}
        if replace(self._credentials, certificates=expected).authenticate_caller(context) is None:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "this lane has no link for the caller")
