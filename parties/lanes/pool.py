"""One role's lanes in one job: threads of its daemon, or else on its Dask workers."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mpc.lane_runner import LaneRunner
from mpc.lanes import InlineRunner, Lane
from mpc.roles import Roles
from mpc.session import Session
from parties.lanes import endpoints
from parties.lanes.direct import LaneConnection
from parties.lanes.endpoints import LaneEndpoint
from parties.lanes.negotiation import LaneRequest, negotiate_lane_count
from parties.lanes.spill import SpillStore
from parties.lanes.threads import ThreadRunner
from parties.member import MemberContext
from parties.placement import get_member_name, list_lane_peers
from parties.transport.stream_channel import Outbox, PeerLostError, StreamChannel
from parties.transport.tls import Credentials

if TYPE_CHECKING:  # Dask is optional.
    from parties.lanes.cluster import DaskCluster


class JobContext(NamedTuple):
    """The state that a member's roles share in one job."""

    job: bytes
    roles: Roles
    member: MemberContext
    credentials: Credentials
    spill: SpillStore
    lane_requests: Mapping[str, LaneRequest]  # By member, from the job's handshake.
    pull: Callable[[str, int, str], Iterator[bytes]]  # Arguments: receiver, lane, sender.
    on_lost: Callable[[PeerLostError], None]  # Called on an early disconnect. Must not block.


class RoleLanePool:
    """Lanes need no closing round: they are idle once every role has left the main channel."""

    def __init__(self, local_role: str, context: JobContext) -> None:
        self._role, self._context = local_role, context
        self._peers = list_lane_peers(local_role, context.roles)
        self.main = StreamChannel(role for role in context.roles.all_roles if role != local_role)
        self._lock, self._opened, self._closed = threading.Lock(), False, False
        self._links = {0: self.main}
        self._threads: list[ThreadRunner] = []
        self._connections: list[LaneConnection] = []
        self._cluster: DaskCluster | None = None

    def get_links(self, lane: int) -> StreamChannel:
        """Create the links on demand: a peer may request a lane before this role opens it."""
        with self._lock:
            if lane not in self._links:
                self._links[lane] = StreamChannel(self._peers)
                if self._closed:
                    self._links[lane].close()
            return self._links[lane]

    def handle_disconnect(self, outbox: Outbox, lane: int) -> None:
        """Handle the end of the stream that reads from `outbox`."""
        outbox.close()
        if not self.main.is_finishing:
            self._context.on_lost(PeerLostError(outbox.peer, in_lane=lane > 0))

    @property
    def bytes_sent(self) -> int:
        worker_bytes = self._cluster.bytes_sent if self._cluster else 0
        return sum(links.bytes_sent for links in self._list_links()) + worker_bytes

    def open_runners(self, session: Session, chunk_count: int) -> Sequence[LaneRunner]:
        assert not self._opened, "a job opens its lanes once"
        self._opened = True
        by_member = self._context.lane_requests
        requests = {role: by_member[get_member_name(role)] for role in session.roles.all_roles}
        on_dask = [role for role in requests if requests[role].on_dask and chunk_count > 1]
        if self._role in on_dask:
            requests[self._role] = requests[self._role].scale_to_workers(self._connect_cluster())
            for peer in self.main.outboxes:
                self.main.send_arrays(peer, "lanes", requests[self._role].elements)
        for role in {*on_dask} - {self._role}:
            requests[role] = LaneRequest.receive_from(self.main, role, "lanes")
        lane_count = negotiate_lane_count(requests.values(), chunk_count)
        if lane_count == 1 and not on_dask:
            return [InlineRunner(Lane(session, self._context.spill.store_array))]
        listening = [peer for peer in self._peers if peer in on_dask]
        if self._cluster:
            return self._start_worker_lanes(self._cluster, listening, lane_count)
        certificates = self._exchange_certificates(listening, [], lane_count)
        by_lane = self._exchange_endpoints(listening, certificates, [])
        return [self._start_thread_lane(lane, by_peer) for lane, by_peer in enumerate(by_lane, 1)]

    def close(self) -> None:
        """Unblock every wait for a peer or a worker. Thread-safe."""
        self._closed = True
        for links in self._list_links():
            links.close()
        if self._cluster:
            self._cluster.close()

    def release_resources(self) -> None:
        """Free the resources. Call it after `close`, once the role's thread has ended."""
        for thread in self._threads:
            thread.join_thread()
        for links in self._list_links():
            links.release_streams()
        for connection in self._connections:
            connection.close()
        if self._cluster:
            self._cluster.release_resources()

    def _connect_cluster(self) -> list[int]:
        from parties.lanes.cluster import DaskCluster

        member = self._context.member
        assert member.dask
        self._cluster = DaskCluster(member.name, member.dask)
        if self._closed:
            self._cluster.close()
        return self._cluster.connect_workers()

    def _start_thread_lane(self, lane: int, by_peer: Mapping[str, LaneEndpoint]) -> LaneRunner:
        role, context, links = self._role, self._context, self.get_links(lane)

        def pull_frames(peer: str) -> Iterator[bytes]:
            if peer not in by_peer:
                return context.pull(role, lane, peer)
            connection = LaneConnection(context.credentials, role, peer, by_peer[peer])
            outbox = links.outboxes[peer]
            self._connections.append(connection)
            outbox.claim_stream()
            connection.push_frames(outbox, partial(self.handle_disconnect, outbox, lane))
            return connection.pull_frames()

        links.open_streams(pull_frames)
        self._threads.append(ThreadRunner(role, context.roles, links, context.spill.store_array))
        return self._threads[-1]

    def _start_worker_lanes(
        self, cluster: DaskCluster, listening: list[str], lane_count: int
    ) -> Sequence[LaneRunner]:
        from parties.lanes.worker import WorkerConfig, WorkerLane

        job, roles, member, credentials, *_ = self._context
        assert member.dask
        budget, ports = member.limits.memory_mb << 20, member.dask.port_range
        config = WorkerConfig(job, self._role, roles, budget, ports, credentials.timeouts)
        runners = cluster.create_runners(lane_count)
        local_pems = cluster.call_all_lanes(WorkerLane.create_identity, [config] * lane_count)
        certificates = self._exchange_certificates(listening, local_pems, lane_count)
        daemons = {peer: credentials.certificates[get_member_name(peer)] for peer in self._peers}
        pinned = [daemons | by_peer for by_peer in certificates]
        addresses = cluster.call_all_lanes(WorkerLane.start_listener, pinned)
        by_lane = self._exchange_endpoints(listening, certificates, addresses)
        cluster.call_all_lanes(WorkerLane.connect_peers, by_lane)
        return runners

    def _exchange_certificates(
        self, listening: list[str], local_texts: list[str], lane_count: int
    ) -> list[dict[str, str]]:
        """Return, for each lane, the certificates of the peers that listen on workers."""
        certificates = endpoints.exchange_texts(
            self.main, self._peers, listening, local_texts, lane_count
        )
        for by_peer in certificates:
            for peer, pem in by_peer.items():
                endpoints.check_certificate(peer, pem)
        return certificates

    def _exchange_endpoints(
        self, listening: list[str], certificates: list[dict[str, str]], local_texts: list[str]
    ) -> list[dict[str, LaneEndpoint]]:
        """Exchange the lanes' addresses, which exist only once the certificates are pinned."""
        member, by_lane = self._context.member, []
        addresses = endpoints.exchange_texts(
            self.main, self._peers, listening, local_texts, len(certificates)
        )
        for pems, by_peer in zip(certificates, addresses, strict=True):
            for peer, address in by_peer.items():
                allowed = member.workers.get(get_member_name(peer), ())
                endpoints.check_address(member.name, peer, address, allowed)
            by_lane.append({peer: LaneEndpoint(pems[peer], by_peer[peer]) for peer in listening})
        return by_lane

    def _list_links(self) -> list[StreamChannel]:
        with self._lock:
            return list(self._links.values())
