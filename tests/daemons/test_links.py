"""Slow links, the timeouts that govern them, and the release of cancelled streams."""

import copy
import datetime
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import grpc
import numpy as np
import psutil
import pytest

from parties.config import Timeouts, read_config
from parties.transport.peers import PeerConnections
from parties.transport.stream_channel import StreamChannel, encode_header
from parties.transport.streams import register_stream_handlers
from parties.transport.tls import Credentials, generate_identity
from parties.wire.v1.party_pb2 import LinkRequest
from ssglm import InputError
from support.paths import ROOT
from support.reference import assert_matches, fit_reference
from support.service import Service, build_job, simulate_table, split_table, wait_until

Network = runpy.run_path(str(ROOT / "benchmarks" / "relay.py"))["Network"]
COLUMNS = ["x0", "x1", "x2"]


@contextmanager
def serve_stream(send_frames, timeouts):
    """Yield the credentials and port of a server whose Pull calls `send_frames`."""
    key, certificate = generate_identity("a", "party", datetime.timedelta(days=1))
    credentials = Credentials("a", key, {"a": certificate}, timeouts)
    server = grpc.server(ThreadPoolExecutor(1), options=credentials.get_server_options())
    register_stream_handlers(server, lambda request, context: send_frames())
    port = server.add_secure_port("127.0.0.1:0", credentials.create_server_credentials())
    server.start()
    try:
        yield credentials, port
    finally:
        server.stop(0)


def transfer_frame(timeouts):
    """Return the byte count of a stream whose first frame takes 8 seconds, or None on failure."""
    received = threading.Event()

    def send_frames():
        yield bytes(2_000_000)
        received.wait(60)
        yield b"end"

    with (
        serve_stream(send_frames, timeouts) as (credentials, port),
        ExitStack() as cleanup,
        closing(Network(2, 0.01)) as network,
        closing(PeerConnections(credentials, {}, bulk=True)) as peers,
        suppress(grpc.RpcError),
    ):
        peers.addresses["a"] = f"127.0.0.1:{network.open_route('b', 'a', port)}"
        cleanup.callback(received.set)
        stream = peers["a"].Pull(LinkRequest())
        size = len(next(stream))
        received.set()
        return size + sum(map(len, stream))


def test_transfer_seconds_and_not_peer_seconds_limits_a_slow_transfer():
    timeouts = [Timeouts(peer_seconds=4), Timeouts(peer_seconds=4, transfer_seconds=4)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(transfer_frame, timeouts)) == [2_000_003, None]


def test_a_job_completes_at_1_megabit_and_a_paused_peer_is_still_detected(tmp_path):
    frame, formula = simulate_table(), f"y ~ {' + '.join(COLUMNS)}"
    tables = split_table(frame, a="y x0", b="x1 x2")
    with closing(Network(1, 0.01)) as network, Service(tmp_path, tables) as service:
        for name, other in ("ab", "ba"):
            members = copy.deepcopy(service.configs[name]["members"])
            port = int(members[other]["address"].rpartition(":")[2])
            members[other]["address"] = f"127.0.0.1:{network.open_route(name, other, port)}"
            service.configs[name] |= {"members": members, "timeouts": {"peer_seconds": 8}}
        with service.start_daemons().connect() as federation:
            assert_matches(
                federation.fit(formula), fit_reference(frame[COLUMNS], frame.y, "gaussian")
            )
            job = build_job(federation, formula)
            calls = [federation._client.peers[name].Run.future(job) for name in service.daemons]
            wait_until(lambda: service.read_audit_log("b")[-1]["job"] == job.id.hex())
            service.processes["b"].send_signal(signal.SIGSTOP)
            assert calls[0].exception(120).details().startswith("b stopped or cannot be reached")


@pytest.mark.parametrize("name", ["a", "ana"])
@pytest.mark.parametrize("key", ["peer_seconds", "transfer_seconds"])
def test_timeouts_are_read_and_validated(tmp_path, name, key):
    with Service(tmp_path, split_table(simulate_table(5), a="y")) as service:
        service.configs[name]["timeouts"] = {key: 90}
        assert getattr(read_config(service.write_config(name)).timeouts, key) == 90
        for value in (3, 86_401, -1, 2.5, "20"):
            service.configs[name]["timeouts"] = {key: value}
            with pytest.raises(InputError, match=f"timeouts.{key}"):
                read_config(service.write_config(name))


def test_release_frees_the_connection_of_a_cancelled_stream():
    """`Links.release` uses private attributes of grpcio, so this guards each upgrade of it."""
    stopping = threading.Event()

    def send_frames():
        yield encode_header("step", 0)
        stopping.wait()

    def count_connections():
        connections = psutil.Process().net_connections()
        return sum(
            bool(connection.raddr) and connection.raddr.port == port for connection in connections
        )

    with serve_stream(send_frames, Timeouts()) as (credentials, port), ExitStack() as cleanup:
        cleanup.callback(stopping.set)
        links = StreamChannel(["a"])
        peers = PeerConnections(credentials, {"a": f"127.0.0.1:{port}"})
        links.open_streams(lambda name: peers[name].Pull(LinkRequest()))
        links.receive_array("a", "step", (0,), np.uint8)
        links.close()
        assert links._streams["a"]._state.due
        assert count_connections() == 1
        links.release_streams()
        assert not links._streams["a"]._state.due
        peers.evict_connections(["a"])
        del links
        wait_until(lambda: not count_connections())
