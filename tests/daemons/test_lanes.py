"""Thread lanes in real daemons, and the spilling array store. test_dask.py covers workers."""

import gc
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mpc.backends import uint128
from mpc.precision import CHUNK_ROWS
from parties.config import MAX_LANES, Limits
from parties.failure import ScratchError
from parties.lanes.negotiation import LaneRequest, negotiate_lane_count
from parties.lanes.spill import SpillStore
from parties.member import MemberContext
from parties.storage.store import JobStore
from ssglm import PartyError
from support.service import Service, assert_fits, simulate_table, split_table, wait_until

FRAME = simulate_table(2 * CHUNK_ROWS + 100)
LONG_FIT = {"solver": "sgd", "irls_steps": 0, "epochs": 10000, "batch_size": 64}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Every share is spilled, and c is both a contributor and the dealer."""
    tables = split_table(FRAME, a="y x0", b="x1 x2", c="x3")
    options = {"policy": {"sgd_options": True}, "limits": {"memory_mb": 0}}
    with Service(tmp_path_factory.mktemp("lanes"), tables, dealer=False, **options) as service:
        yield service.start_daemons()


def list_unlinked_files(pid):
    directory = f"/proc/{pid}/fd"
    paths = [os.path.realpath(f"{directory}/{descriptor}") for descriptor in os.listdir(directory)]
    return [path for path in paths if "/jobs/" in path and path.endswith("(deleted)")]


def test_fit_in_lanes_matches_reference_and_counts_lane_bytes(service):
    with service.connect() as federation:
        fit = assert_fits(federation, FRAME, "x0", "x1", "x2", "x3")
    assert fit.bytes_sent > 500 * len(FRAME)


def test_a_cancelled_job_leaves_no_lane_and_no_file(service):
    daemons = [psutil.Process(service.processes[name].pid) for name in "ab"]
    descriptor_counts = [daemon.num_fds() for daemon in daemons]
    with service.connect() as federation, ThreadPoolExecutor() as pool:
        fit_future = pool.submit(federation.fit, "y ~ x0 + x1 + x2 + x3", **LONG_FIT)
        wait_until(
            lambda: fit_future.done() or all(list_unlinked_files(daemon.pid) for daemon in daemons)
        )
        assert not service.list_saved_jobs("a") + service.list_saved_jobs("b")
        federation.cancel(federation.jobs()[-1].id)
        with pytest.raises(PartyError, match="cancelled by ana"):
            fit_future.result()
    for daemon, before in zip(daemons, descriptor_counts, strict=True):
        wait_until(
            lambda d=daemon: not list_unlinked_files(d.pid)
        )  # It closes once the lanes have ended.
        wait_until(lambda d=daemon, before=before: d.num_fds() < before + 8)
    assert not any("internal error" in service.read_log(name) for name in service.daemons)


def test_lane_count_is_the_largest_request_that_all_members_allow(tmp_path):
    def create_request(lanes=None, dealt=True):
        return LaneRequest.from_member(
            MemberContext("a", JobStore(tmp_path), {}, Limits(lanes=lanes)), has_dealer=dealt
        )

    assert create_request().lane_count >= 4
    assert negotiate_lane_count([create_request(), create_request(60)], 100) == 60
    assert negotiate_lane_count([create_request(), create_request(60)], 7) == 7
    assert negotiate_lane_count([create_request(2), create_request(60)], 100) == 2
    assert negotiate_lane_count([create_request(dealt=False)] * 2, 100) == 1
    assert negotiate_lane_count([LaneRequest(255, 255, False)], 1000) == MAX_LANES
    assert negotiate_lane_count([LaneRequest(0, 0, False)], 1000) == 1


def test_arrays_over_the_memory_budget_are_spilled_and_restored(tmp_path):
    elements = np.arange(6000, dtype=np.uint64).reshape(6, 1000)
    spill = SpillStore(elements.nbytes, tmp_path)
    first = spill.store_array(elements)
    assert first() is elements
    for array in (elements, elements.T, elements[::2, :7], uint128.from_signed(elements[0])):
        restored = spill.store_array(array)()
        assert not np.shares_memory(restored, array)
        assert np.array_equal(restored, array)
    assert not list(tmp_path.iterdir())
    del first
    gc.collect()
    assert spill.store_array(elements)() is elements
    spill.close()


def test_full_disk_and_missing_directory_are_reported(tmp_path):
    elements, spill = np.ones(4096, np.uint64), SpillStore(0, tmp_path)
    with pytest.raises(ScratchError, match=r"cannot write in its scratch directory \(ENOENT\)"):
        SpillStore(0, tmp_path / "gone").store_array(elements)
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, previous_limits[1]))
    try:
        with pytest.raises(ScratchError, match="the disk of its scratch directory is full"):
            spill.store_array(elements)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        spill.close()
