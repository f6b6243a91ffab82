"""A daemon's authentication, authorisation and request validation, over TLS on loopback."""

import datetime
import secrets
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from mpc.disclosure import ANALYST
from mpc.errors import InputError, PartyError
from parties.member import MemberContext
from parties.service.daemon import Daemon
from parties.storage.store import JobStore
from parties.tables.dataset import Dataset
from parties.transport.peers import PeerConnections
from parties.transport.stream_channel import encode_header
from parties.transport.streams import StreamingStub
from parties.transport.tls import Credentials, generate_identity
from parties.wire import JOB_ID_BYTES, PROTOCOL
from parties.wire.v1 import party_pb2 as wire
from ssglm.client.progress import ProgressReporter
from ssglm.client.rpc import DaemonClient

Code = grpc.StatusCode
DAY = datetime.timedelta(days=1)
COLUMNS = {"a": "y", "b": "x", "c": "z"}
SECRET = "Ada Lovelace claimed 31415"
TIMEOUT_SECONDS = 60  # Makes a test fail, not hang, if a daemon is unresponsive.


class Network:
    """Three data parties and a dealer, in this process."""

    def __init__(self, directory, cleanup):
        self._cleanup = cleanup
        roles = {"dealer": "dealer", ANALYST: "analyst", "other": "analyst"}
        roles |= dict.fromkeys(COLUMNS, "party")
        identities = {name: generate_identity(name, role, DAY) for name, role in roles.items()}
        self.certificates = {name: certificate for name, (_, certificate) in identities.items()}
        self.members = {
            name: Credentials(name, key, self.certificates) for name, (key, _) in identities.items()
        }
        datasets = {"dealer": {}}
        for name, column in COLUMNS.items():
            path, noise = directory / f"{name}.csv", np.random.default_rng(ord(name)).random(50)
            path.write_text(
                "\n".join([f"id,{column}", *(f"{k},{k + v}" for k, v in enumerate(noise))])
            )
            datasets[name] = {"table": Dataset("table", path, ["id"])}
        daemons = {
            name: Daemon(
                self.members[name], MemberContext(name, JobStore(directory / name), local_datasets)
            )
            for name, local_datasets in datasets.items()
        }
        self.addresses = {}
        for name, daemon in daemons.items():
            self.addresses[name] = f"127.0.0.1:{daemon.start_server('127.0.0.1:0')}"
            cleanup.callback(daemon.stop_server)
        for daemon in daemons.values():
            daemon.set_peer_addresses(self.addresses)
        self.peers = PeerConnections(self.members[ANALYST], self.addresses)
        self.client = DaemonClient(self.peers, None)
        cleanup.callback(self.peers.close)

    def create_stub(self, caller, callee):
        return self.wrap_channel(self.members[caller].open_channel(callee, self.addresses[callee]))

    def wrap_channel(self, channel):
        return StreamingStub(self._cleanup.enter_context(channel))

    def run_job(self, job):
        return self.client.run_job(job, ProgressReporter(False))

    def send_job(self, job, names=("a", "b", "dealer")):
        return {name: self.peers[name].Run.future(job, TIMEOUT_SECONDS) for name in names}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with ExitStack() as cleanup:
        yield Network(tmp_path_factory.mktemp("parties"), cleanup)


def create_job(**changes):
    tables = [wire.Description(party=p, columns=[COLUMNS[p]], id_columns=["id"]) for p in "ab"]
    fit = wire.Fit(
        settings=wire.Settings(family="gaussian", solver="irls"),
        intercept=True,
        model=wire.Model(formula="y ~ x", tables=tables),
    )
    fields = {"protocol": PROTOCOL, "parties": ["a", "b"], "dealer": "dealer", "fit": fit}
    fields["datasets"] = ["table"] * len(changes.get("parties", "ab"))
    return wire.Job(**{"id": secrets.token_bytes(JOB_ID_BYTES), **fields, **changes})


def expect_rpc_error(method, request):
    with pytest.raises(grpc.RpcError) as caught:
        method(request, timeout=TIMEOUT_SECONDS)
    return caught.value


def get_describe_error_code(stub):
    return expect_rpc_error(stub.Describe, wire.DescribeRequest()).code()


def pull_first_frame(stub, job, receiver):
    request = wire.LinkRequest(job=job.id, sender="a", receiver=receiver)
    frames = stub.Pull(request, timeout=TIMEOUT_SECONDS)
    return next(frames), frames


def patch_role_programs(monkeypatch, **programs):
    """Make each role run `programs[role](channel)` instead of its task."""

    def run_program(authorized_job, role, channel, progress, lane_pool):
        programs.get(role, lambda channel: None)(channel)
        return wire.Result()

    monkeypatch.setattr("parties.jobs.authorized_job.AuthorizedJob.run_role", run_program)


def test_the_analyst_is_served(network):
    description = network.create_stub(ANALYST, "a").Describe(
        wire.DescribeRequest(), timeout=TIMEOUT_SECONDS
    )
    assert description.columns == ["y"]
    assert network.run_job(create_job())["a"].stop == "converged"


def test_a_caller_without_tls_is_refused(network):
    channel = grpc.insecure_channel(network.addresses["a"], [("grpc.enable_http_proxy", 0)])
    assert get_describe_error_code(network.wrap_channel(channel)) is Code.UNAVAILABLE


def test_a_caller_without_a_certificate_is_refused(network, monkeypatch):
    create_credentials = grpc.ssl_channel_credentials
    monkeypatch.setattr(
        grpc, "ssl_channel_credentials", lambda trusted, *_: create_credentials(trusted)
    )
    assert get_describe_error_code(network.create_stub(ANALYST, "a")) is Code.UNAVAILABLE


def test_impostor_analyst_is_rejected(network):
    key, certificate = generate_identity(ANALYST, "analyst", DAY)
    impostor = Credentials(ANALYST, key, {**network.certificates, ANALYST: certificate})
    channel = impostor.open_channel("a", network.addresses["a"])
    assert get_describe_error_code(network.wrap_channel(channel)) is Code.UNAVAILABLE


def test_member_cannot_impersonate_another(network):
    channel = network.members[ANALYST].open_channel("b", network.addresses["dealer"])
    assert get_describe_error_code(network.wrap_channel(channel)) is Code.UNAVAILABLE


@pytest.mark.parametrize("caller", ["a", "b", "dealer"])
def test_only_the_analyst_describes_runs_and_follows(network, caller):
    stub, job = network.create_stub(caller, "a"), create_job()
    assert get_describe_error_code(stub) is Code.PERMISSION_DENIED
    assert expect_rpc_error(stub.Run, job).code() is Code.PERMISSION_DENIED
    for method in (stub.Follow, stub.Fetch):
        assert expect_rpc_error(method, wire.JobId(job=job.id)).code() is Code.PERMISSION_DENIED
    for method in (stub.List, stub.Datasets, stub.Probe):
        assert expect_rpc_error(method, wire.Empty()).code() is Code.PERMISSION_DENIED


def test_an_analyst_sees_and_cancels_only_its_own_jobs(network):
    job, other = create_job(), network.create_stub("other", "a")
    pending_calls = network.send_job(job, ["a"])
    _, _stream = pull_first_frame(
        network.create_stub("b", "a"), job, "b"
    )  # So the job has arrived.
    other.Cancel(wire.Cancellation(job=job.id))
    network.create_stub("c", "a").Cancel(
        wire.Cancellation(job=job.id, reason="c has no part in it")
    )
    assert not other.List(wire.Empty()).jobs
    assert not other.Follow(wire.JobId(job=job.id)).stage
    assert expect_rpc_error(other.Fetch, wire.JobId(job=job.id)).details() == "it knows no such job"
    network.client.cancel_job(job.id, ["a"])
    assert pending_calls["a"].exception().details() == "the job was cancelled by analyst"


def test_link_is_served_once_and_only_to_its_receiver(network):
    def is_denied(caller, receiver):
        with pytest.raises(grpc.RpcError) as caught:
            pull_first_frame(network.create_stub(caller, "a"), job, receiver)
        return caught.value.code() is Code.PERMISSION_DENIED

    job = create_job()
    pending_calls = network.send_job(job, ["a"])
    frame, _stream = pull_first_frame(network.create_stub("dealer", "a"), job, "dealer")
    assert frame.startswith(encode_header("job", 32))
    assert is_denied("dealer", "dealer")
    assert is_denied("dealer", "b")
    assert is_denied(ANALYST, "b")
    assert is_denied("c", "b")
    assert is_denied("c", "c")  # A member with no role in this job.
    assert is_denied("c", "c (dealer)")
    assert not pending_calls["a"].done()
    network.client.cancel_job(job.id, ["a"])


@pytest.mark.parametrize(
    ("callee", "changes", "message"),
    [
        ("a", {"protocol": PROTOCOL + 1}, f"uses protocol {PROTOCOL + 1}"),
        ("dealer", {"protocol": 0}, "uses protocol 0"),
        ("a", {"id": b"short"}, "a job's ID has"),
        ("a", {"dealer": "a"}, "may not also deal"),
        ("a", {"dealer": "b"}, "may not also deal"),
        ("b", {"dealer": "b"}, "may not also deal"),
        ("b", {"parties": ["a", "b", "c"], "dealer": "c"}, "may not also deal"),
        ("a", {"parties": ["a"]}, "at least two parties"),
        ("a", {"parties": ["a", "b", "a"]}, "name of its own"),
        ("a", {"parties": ["a", "stranger"]}, "no party named 'stranger'"),
        ("a", {"dealer": ANALYST}, "no dealer named 'analyst'"),
        ("a", {"dealer": "c"}, "no dealer named 'c'"),
        ("c", {}, "no role in the job"),
        ("dealer", {"parties": ["a", "dealer"], "dealer": ""}, "no party named 'dealer'"),
        ("a", {"datasets": ["x" * (1 << 20)]}, "at most 1,048,576 bytes"),
    ],
)
def test_a_job_with_a_wrong_version_or_roles_is_refused(network, callee, changes, message):
    error = expect_rpc_error(network.peers[callee].Run, create_job(**changes))
    assert error.code() is Code.INVALID_ARGUMENT
    assert message in error.details()


@pytest.mark.parametrize("changed_field", ["seed", "formula", "analyst"])
def test_parties_that_were_sent_different_jobs_refuse(network, changed_field):
    """With different seeds they would put their rows in different orders."""
    job, other = create_job(), wire.Job()
    other.CopyFrom(job)
    other.fit.settings.MergeFrom(wire.Settings(seed=1 if changed_field == "seed" else None))
    other.fit.model.formula += " + log(x)" * (changed_field == "formula")
    sender = network.create_stub("other" if changed_field == "analyst" else ANALYST, "b")
    calls = network.send_job(job, ["a", "dealer"]) | {"b": sender.Run.future(other)}
    with pytest.raises(InputError, match="was sent a different job"):
        network.client.gather_replies(calls)


def test_non_holder_party_can_be_the_dealer(network):
    job = create_job(parties=["a", "c", "b"], dealer="c")
    results = network.run_job(job)
    assert set(results) == {"a", "b", "c"}
    assert results["a"].stop == "converged"
    with pytest.raises(InputError, match="already been sent"):
        network.run_job(job)


@pytest.mark.parametrize(
    ("step", "size"), [("select", 64), ("masked", 63), ("masked", 65), ("masked", 1 << 20)]
)
def test_unexpected_step_or_size_is_rejected(network, monkeypatch, step, size):
    def send_frame(channel):
        channel.send_arrays("a", step, np.zeros(size, np.uint8))

    patch_role_programs(
        monkeypatch,
        a=lambda channel: channel.receive_array("b", "masked", (8,), np.uint64),
        b=send_frame,
    )
    calls = network.send_job(create_job())
    assert calls["a"].exception(TIMEOUT_SECONDS).code() is Code.ABORTED
    assert calls["a"].details() == "b violated the protocol: it did not send 64 bytes of 'masked'"
    for call in calls.values():
        call.cancel()


@pytest.mark.parametrize(
    ("error", "error_type", "message"),
    [
        (KeyError(SECRET), PartyError, "b failed: internal error (KeyError)"),
        (MemoryError(SECRET), PartyError, "b failed: it ran out of memory"),
        (InputError("a cell is wrong", private=SECRET), InputError, "b: a cell is wrong"),
    ],
    ids=["internal", "memory", "input"],
)
def test_outgoing_error_contains_no_private_data(network, monkeypatch, error, error_type, message):
    def raise_error(channel):
        raise error

    def wait_for_message(channel):
        channel.receive_array("b", "masked", (1,), np.uint8)

    patch_role_programs(monkeypatch, a=wait_for_message, b=raise_error, dealer=wait_for_message)
    calls = network.send_job(create_job())
    with pytest.raises(error_type) as caught:
        network.client.gather_replies(calls)
    assert str(caught.value) == message
    assert not any("Ada" in f"{call!r} {call.trailing_metadata()}" for call in calls.values())

    monkeypatch.undo()
    assert network.run_job(create_job())["a"].stop == "converged"
