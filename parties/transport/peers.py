"""Connections to the other members, health checks and diagnosis of connection failures."""

import ssl
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from parties.transport.streams import StreamingStub
from parties.transport.tls import Credentials, parse_identity

CAUSE_METADATA = "ssglm-cause"  # The trailing metadata key for why a health check failed.


class PeerConnections:
    """Caches connections across jobs. Call `evict_connections` after any failure.

    Otherwise gRPC fails calls to a restarted peer until its reconnect back-off has elapsed.
    """

    def __init__(
        self, credentials: Credentials, addresses: Mapping[str, str], *, bulk: bool = False
    ) -> None:
        """`bulk` is for a daemon, whose connections carry frames."""
        self._bulk, self._probe_seconds = bulk, credentials.timeouts.peer_seconds / 4
        self.credentials, self.addresses = credentials, dict(addresses)
        self._connections: dict[str, tuple[grpc.Channel, StreamingStub]] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> StreamingStub:
        with self._lock:
            if name not in self._connections:
                channel = self.open_channel(name, bulk=self._bulk)
                self._connections[name] = channel, StreamingStub(channel)
            return self._connections[name][1]

    def open_channel(self, name: str, *, bulk: bool = False) -> grpc.Channel:
        """Open an uncached connection to `name`. The caller closes it."""
        return self.credentials.open_channel(name, self.addresses[name], bulk=bulk)

    def get_member_names(self, role: str) -> list[str]:
        return [name for name in self.addresses if self.credentials.get_role(name) == role]

    def evict_connections(self, names: Iterable[str]) -> None:
        """Remove `names` from the cache. A connection stays open while its stub is referenced."""
        with self._lock:
            for name in names:
                self._connections.pop(name, None)

    def close(self) -> None:
        with self._lock:
            while self._connections:
                self._connections.popitem()[1][0].close()

    def check_peers(self, names: Iterable[str]) -> dict[str, str]:
        """Return each member's health check error, or "" if it is serving."""
        names = list(names)
        with ThreadPoolExecutor(max(len(names), 1)) as pool:
            return dict(zip(names, pool.map(self._check_peer, names), strict=True))

    def check_health(self, name: str) -> str:
        """Return why `name` is not serving, or "". Raise RpcError if it does not respond."""
        with self.open_channel(name) as channel:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            reply, call = stub.Check.with_call(health_pb2.HealthCheckRequest(), self._probe_seconds)
        if cause := dict(call.trailing_metadata()).get(CAUSE_METADATA):
            return f"{name} cannot run jobs: {cause}"
        return "" if reply.status == reply.SERVING else f"{name} is shutting down"

    def _check_peer(self, name: str) -> str:
        try:
            return self.check_health(name)
        except grpc.RpcError:
            return self.diagnose_connection(name)

    def diagnose_connection(self, name: str) -> str:
        """Return why a call to `name` failed. gRPC gives no cause, so inspect its certificate."""
        local_name, address = self.credentials.name, self.addresses[name]
        for member in (local_name, name):
            identity = parse_identity(self.credentials.certificates[member])
            if validity_error := identity.get_validity_error():
                return f"the certificate of {member} {validity_error}"
        host, _, port = address.rpartition(":")
        try:
            endpoint = host.strip("[]"), int(port)
            pem = ssl.get_server_certificate(endpoint, timeout=self._probe_seconds)
            presented = parse_identity(pem)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "no answer"
            return f"{name} stopped or cannot be reached at {address} ({cause})"
        if presented.name != name:
            owner = repr(presented.name[:64]) if presented.name else "no member"
            return f"{address} should be {name}, but shows a certificate issued to {owner}"
        if presented != parse_identity(self.credentials.certificates[name]):
            return (
                f"{name} shows a certificate signed by another key than the one that"
                f" {local_name} lists for it; its fingerprint is {presented.fingerprint}"
            )
        return (
            f"{name} is up but refused or dropped the connection: check that it lists"
            f" the current certificate of {local_name}"
        )
