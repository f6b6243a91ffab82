"""Every kind of column-split fit in three lanes, whose tasks and results are pickled."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpc import randomness
from mpc.disclosure import Disclosure
from mpc.lanes import InlineRunner, Lane, LaneExecutor
from mpc.precision import GROUP_ROWS
from mpc.protocols.reveal import reveal_shares
from mpc.ring import Z64
from support.cluster import Cluster, LaneCluster
from support.masking import assert_uniform, check_sums_masked
from support.reference import FAMILIES, assert_matches, fit_reference, simulate_data
from support.sites import assert_expectiles, fit_column_expectiles

ROW_COUNT = 2 * GROUP_ROWS + 500


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr("mpc.lanes.CHUNK_ROWS", GROUP_ROWS)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_statsmodels_and_only_sums_leave_a_lane(family):
    x, y, rng = simulate_data(family, ROW_COUNT)
    offset, cluster = rng.normal(0, 0.2, ROW_COUNT), LaneCluster()
    fit = cluster.fit([x[:, :2], x[:, 2:]], y, family, offset)
    assert_matches(fit, fit_reference(x, y, family, offset))
    assert max(runner.max_result_bytes for runner in cluster.created_runners) < 2000
    first, second, last = (lane.byte_count for lane in cluster.lanes)
    assert first == second > 10 * last


def test_lanes_support_contributor_secret_filter_and_no_intercept():
    x, y, rng = simulate_data("bernoulli", ROW_COUNT)
    keep, blocks = rng.random(ROW_COUNT) < 0.8, [x[:, :1], x[:, 1:3], x[:, 3:]]
    fit = LaneCluster(3).fit(blocks, y, "bernoulli", intercept=False, keep={1: keep})
    assert_matches(fit, fit_reference(x[keep], y[keep], "bernoulli", intercept=False))


@pytest.mark.parametrize("long_chunk_threshold", [2, 8])
def test_holdout_can_start_inside_a_chunk(monkeypatch, long_chunk_threshold):
    monkeypatch.setattr("mpc.lanes._LONG_CHUNK_THRESHOLD", long_chunk_threshold)
    x, y, _ = simulate_data("poisson", ROW_COUNT)
    fit = LaneCluster().fit([x[:, :2], x[:, 2:]], y, "poisson", holdout=0.1)
    training, holdout = np.split(fit.order, [ROW_COUNT - round(ROW_COUNT / 10)])
    reference = fit_reference(x[training], y[training], "poisson")
    assert_matches(fit, reference)
    mean = np.exp(reference.params[0] + x[holdout] @ reference.params[1:])
    assert fit.holdout.rmse == pytest.approx(np.sqrt(np.mean((y[holdout] - mean) ** 2)), rel=1e-4)


def test_sgd_with_batches_that_cross_chunks_and_no_hessian():
    x, y, _ = simulate_data("poisson", ROW_COUNT, 2)
    options = {"solver": "sgd", "std_errors": False, "irls_steps": 0, "batch_size": 6000}
    fit = LaneCluster().fit([x[:, :1], x[:, 1:]], y, "poisson", **options)
    reference = fit_reference(x, y, "poisson")
    assert np.abs((fit.coefficients - reference.params) / reference.bse).max() < 0.1


def test_expectile_in_lanes_matches_reference():
    x, y, _ = simulate_data("gamma", ROW_COUNT, 2)
    fit = fit_column_expectiles([x[:, :1], x[:, 1:]], y, [0.8], cluster=LaneCluster())
    assert_expectiles(fit, x, y, [0.8])


def check_lanes_masked():
    """The columns are binary, so a message without an independent mask has repeated values."""
    x, cluster = np.random.default_rng(0).integers(0, 2, (ROW_COUNT, 3)), LaneCluster(record=True)
    cluster.fit([x[:, 1], x[:, 2]], x[:, 0], "gaussian")
    for lane in cluster.lanes:
        assert not lane.received["dealer"]
        check_sums_masked(lane)
    for holder in "ab":
        received = [message for lane in cluster.lanes for message in lane.received[holder]]
        assert_uniform([((peer, step), array) for peer, step, array in received])


def test_each_lane_uses_independent_masks():
    check_lanes_masked()


def test_mask_check_fails_when_lanes_share_a_seed(monkeypatch):
    seeds = (bytes([k % 2]) * randomness.SEED_BYTES for k in range(100))
    monkeypatch.setattr(randomness, "secrets", SimpleNamespace(token_bytes=lambda n: next(seeds)))
    with pytest.raises(AssertionError, match=r"repeat|small"):
        check_lanes_masked()


def test_reveal_inside_a_lane_raises():
    def reveal_in_lane(chunk):
        reveal_shares(chunk.session, chunk.session.zeros(Z64, (1,)), Disclosure.DEVIANCE, ["a"])

    with pytest.raises(AssertionError, match="may open nothing"):
        Cluster().run_program(
            lambda session: LaneExecutor(session, 10).map_chunks(slice(0, 10), reveal_in_lane)
        )


def test_lane_frees_a_value_when_its_reference_is_deleted():
    def run_role(session):
        lane = Lane(session)
        session.lane_pool = SimpleNamespace(
            open_runners=lambda session, chunks: [InlineRunner(lane)]
        )
        lanes = LaneExecutor(session, 10)
        vector = lanes.scatter_array(np.arange(10))
        assert lanes.map_chunks(slice(2, 5), vector)[0].tolist() == [2, 3, 4]
        del vector
        lanes.map_chunks(lanes.rows, lambda chunk: None)
        return lane.readers

    assert not any(Cluster().run_program(run_role).values())
