"""Daemons and analysts that are killed, paused or interrupted, and concurrent jobs."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from parties.wire.v1 import party_pb2 as wire
from ssglm import InputError, PartyError, PolicyError
from support.reference import assert_matches, fit_reference
from support.service import (
    TIMEOUT_SECONDS,
    Service,
    assert_fits,
    build_job,
    simulate_table,
    split_table,
    wait_until,
)

FRAME = simulate_table()
TABLES = split_table(FRAME, a="y x0", b="x1 x2")
POLICY = {"sgd_options": True, "jobs": 1000}
LONG_FIT = ["fit", "y ~ x0 + x1", "--solver", "sgd", "--irls-steps", "0", "--epochs", "10000"]
LONG_FIT += ["--batch-size", "1", "--learning-rate", "1e-9", "--quiet"]


@pytest.fixture(scope="module")
def paused_service(tmp_path_factory):
    """Yield a second service, in which b is suspended during a fit while other tests run."""
    with Service(tmp_path_factory.mktemp("paused"), TABLES, policy=POLICY) as service:
        analyst, _ = start_long_job(service.start_daemons())
        service.processes["b"].send_signal(signal.SIGSTOP)
        yield service, analyst


@pytest.fixture(scope="module")
def service(tmp_path_factory, paused_service):
    directory, limits = tmp_path_factory.mktemp("faults"), {"running_jobs": 1, "queued_jobs": 3}
    with Service(
        directory, TABLES, analysts=("ana", "bob"), policy=POLICY, limits=limits
    ) as service:
        yield service.start_daemons()


@pytest.fixture
def analyst_federation(service):
    """Yield ana's connection, then check that the daemons can still run a job."""
    with service.connect() as federation:
        yield federation
        for job in list_active_jobs(federation, "a"):  # Only a test that has failed leaves any.
            federation.cancel(job)
        wait_until(lambda: is_idle(federation))
        assert_fits(federation, FRAME, "x0", "x1")
    assert not any("internal error" in service.read_log(name) for name in service.daemons)


def list_job_states(federation, name):
    reply = federation._client.peers[name].List(wire.Empty(), timeout=TIMEOUT_SECONDS)
    return {job.id.hex(): job for job in reply.jobs}


def list_active_jobs(federation, name):
    return [
        key
        for key, job in list_job_states(federation, name).items()
        if job.state in ("queued", "running")
    ]


def is_idle(federation, names=("a", "b", "dealer")):
    return not any(list_active_jobs(federation, name) for name in names)


def start_long_job(service, *options):
    """Start a fit that runs until cancelled. Return its process and job ID once it is fitting."""
    analyst = service.start_command(*LONG_FIT, *options)
    with service.connect() as federation:
        (job,) = wait_until(lambda: list_active_jobs(federation, "a"))
        request = wire.JobId(job=bytes.fromhex(job))
        wait_until(lambda: federation._client.peers["a"].Follow(request).stage == "fitting")
    return analyst, job


def read_error_output(analyst, status):
    out, err = analyst.communicate(timeout=TIMEOUT_SECONDS)
    assert (analyst.returncode, out, len(err.splitlines())) == (status, "", 1), err
    return err


def assert_job_failed(federation, job, message, names=("a", "b", "dealer")):
    wait_until(lambda: is_idle(federation, names))
    for name in names:
        state = list_job_states(federation, name)[job]
        assert state.state == "failed"
        assert message in state.message


@pytest.mark.parametrize("killed_member", ["b", "dealer"])
def test_killed_member_is_named_and_no_model_is_saved(
    service, analyst_federation, tmp_path, killed_member
):
    analyst, job = start_long_job(service, "--save", tmp_path / "model")
    service.processes[killed_member].kill()
    assert f"{killed_member} stopped" in read_error_output(analyst, 1)
    assert_job_failed(
        analyst_federation, job, f"{killed_member} stopped", set(service.daemons) - {killed_member}
    )
    assert not (tmp_path / "model").exists()
    assert not service.list_saved_jobs("a") + service.list_saved_jobs("b")
    with pytest.raises(PartyError, match=f"{killed_member} stopped or cannot be reached at"):
        analyst_federation.fit("y ~ x1")
    service.start_daemons(killed_member)


def test_sigterm_fails_jobs_exits_0_and_preserves_results(service, analyst_federation):
    earlier = assert_fits(analyst_federation, FRAME, "x0", "x2")
    analyst, job = start_long_job(service)
    service.processes["a"].terminate()
    assert service.processes["a"].wait(TIMEOUT_SECONDS) == 0
    assert "a was shut down" in read_error_output(analyst, 1)
    assert_job_failed(analyst_federation, job, "a was shut down", ["b", "dealer"])
    assert json.loads(service.read_log("a").splitlines()[-1])["event"] == "stopped"
    assert service.read_audit_log("a")[-1]["message"] == "a was shut down"
    service.start_daemons("a")
    with service.connect() as reconnected, service.connect("bob") as bob:
        assert list_job_states(reconnected, "a")[earlier.job].state == "done"
        assert_matches(
            reconnected.fetch(earlier.job), fit_reference(FRAME[["x0", "x2"]], FRAME.y, "poisson")
        )
        assert earlier.job not in list_job_states(bob, "a")
        fetch_future = bob._client.peers["a"].Fetch.future(
            wire.JobId(job=bytes.fromhex(earlier.job))
        )
        assert fetch_future.details() == "it knows no such job"


def test_sigint_cancels_the_job_at_every_member(service, analyst_federation):
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A shell's `&` ignores it.
    analyst, job = start_long_job(service)
    signal.signal(signal.SIGINT, previous_handler)
    analyst.send_signal(signal.SIGINT)
    assert read_error_output(analyst, 130) == "ssglm: interrupted\n"
    assert_job_failed(analyst_federation, job, "cancelled by ana")


def test_job_continues_after_analyst_exit_and_can_be_fetched(service, analyst_federation, tmp_path):
    blocking_analyst, first = start_long_job(service)
    analyst = service.start_command("fit", "y ~ x0 + x2", "--family", "poisson", "--save", tmp_path)
    wait_until(
        lambda: all(
            len(list_active_jobs(analyst_federation, name)) == 2 for name in service.daemons
        )
    )
    analyst.kill()
    analyst.wait()
    running, queued = analyst_federation.jobs()[-2:]
    assert (running.id, running.state, queued.state) == (first, "running", "queued")
    with service.connect("bob") as bob, pytest.raises(InputError, match="no recent job"):
        bob.cancel(first)
    with ThreadPoolExecutor() as pool:
        fetch_future = pool.submit(analyst_federation.fetch, queued.id[:8], save=tmp_path)
        assert analyst_federation.cancel(first[:8]).state == "failed"
    assert_matches(fetch_future.result(), fit_reference(FRAME[["x0", "x2"]], FRAME.y, "poisson"))
    assert json.loads((tmp_path / "model.json").read_text())["model"] == queued.id
    assert "cancelled by ana" in read_error_output(blocking_analyst, 1)


def test_full_queue_rejects_new_jobs_and_queued_jobs_complete(service, analyst_federation):
    blocking_analyst, first = start_long_job(service)
    with ThreadPoolExecutor() as pool:
        models = [("x0", "x1"), ("x2",), ("x1", "x2")]
        fits = [pool.submit(assert_fits, analyst_federation, FRAME, *columns) for columns in models]
        try:
            wait_until(
                lambda: all(
                    len(list_active_jobs(analyst_federation, name)) == 4 for name in service.daemons
                )
            )
            with pytest.raises(PolicyError, match="already has 4 jobs running or queued"):
                analyst_federation.fit("y ~ x1")
        finally:
            analyst_federation.cancel(first)
    assert len({fit.result().job for fit in fits}) == 3
    read_error_output(blocking_analyst, 1)


def test_jobs_that_reach_the_members_in_opposite_orders_both_run(service, analyst_federation):
    with service.connect("bob") as bob:
        jobs = {
            analyst_federation: build_job(analyst_federation, "y ~ x1"),
            bob: build_job(bob, "y ~ x2"),
        }
        calls = []
        for federation, name in [
            (analyst_federation, "a"),
            (bob, "dealer"),
            (bob, "b"),
            (analyst_federation, "b"),
            (bob, "a"),
            (analyst_federation, "dealer"),
        ]:
            job = jobs[federation]
            calls.append(federation._client.peers[name].Run.future(job, TIMEOUT_SECONDS))
            wait_until(
                lambda f=federation, name=name, job=job: job.id.hex() in list_job_states(f, name)
            )
        assert not any(call.exception() for call in calls)
        for (federation, job), column in zip(jobs.items(), ("x1", "x2"), strict=True):
            assert_matches(
                federation.fetch(job.id.hex()), fit_reference(FRAME[column], FRAME.y, "gaussian")
            )


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"protocol": 99}, "uses protocol 99"), ({"dealer": "b"}, "not also deal")],
)
def test_job_rejected_by_one_member_fails_at_the_others(
    service, analyst_federation, changes, message
):
    job = build_job(analyst_federation, "y ~ x1")
    other, peers = wire.Job(), analyst_federation._client.peers
    other.CopyFrom(job)
    other.MergeFrom(wire.Job(**changes))
    assert message in peers["b"].Run.future(other, TIMEOUT_SECONDS).details()
    for call in [peers[name].Run.future(job, TIMEOUT_SECONDS) for name in ("a", "dealer")]:
        assert call.details() == "b did not take the job"
    assert service.read_audit_log("b")[-1]["job"] == job.id.hex()


def test_refusals_cannot_fill_the_audit_log(service, analyst_federation):
    """This must be the last test that uses bob, because the dealer then rate-limits him."""
    with service.connect("bob") as bob:
        job, dealer = build_job(bob, "y ~ x1"), bob._client.peers["dealer"]
        job.ClearField("fit")
        job.datasets[0] = "x" * 1_000_000
        responses = []
        for number in range(20):
            job.id = bytes([number]) * 16
            responses.append(dealer.Run.future(job, TIMEOUT_SECONDS).details())
    assert "no task" in responses[0]
    assert responses[-1] == "it has refused bob too often, and takes no job for a day"
    events = [
        line["event"] for line in service.read_audit_log("dealer") if line["analyst"] == "bob"
    ]
    assert events[-3:] == ["job", "silenced", "refused"]


def test_repeated_jobs_leak_no_threads_descriptors_or_memory(service, analyst_federation):
    def run_jobs(rounds):
        for _ in range(rounds):
            assert analyst_federation.fit("y ~ x1").converged
            for formula in ("y ~ I(x1 > 5)", "x0 ~ x1"):
                with pytest.raises(InputError):
                    analyst_federation.fit(formula, family="bernoulli")
        wait_until(lambda: is_idle(analyst_federation))

    daemons = [psutil.Process(service.processes[name].pid) for name in service.daemons]
    run_jobs(2)
    before = [(p.num_threads(), p.num_fds(), p.memory_info().rss) for p in daemons]
    run_jobs(6)
    for process, (threads, handles, memory) in zip(daemons, before, strict=True):
        wait_until(lambda p=process, threads=threads: p.num_threads() < threads + 10)
        wait_until(lambda p=process, handles=handles: p.num_fds() < handles + 8)
        assert process.memory_info().rss < memory + (40 << 20)


def test_paused_party_times_out_and_can_rejoin(paused_service):
    service, analyst = paused_service
    assert "b stopped or cannot be reached" in read_error_output(analyst, 1)
    with service.connect() as federation:
        (job,) = list_job_states(federation, "a")
        assert_job_failed(federation, job, "b stopped", ["a", "dealer"])
        service.processes["b"].send_signal(signal.SIGCONT)
        assert_fits(federation, FRAME, "x0", "x1")
        wait_until(lambda: is_idle(federation))
