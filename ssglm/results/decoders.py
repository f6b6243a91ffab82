"""The result decoder of each job type."""

from collections.abc import Callable
from importlib import import_module

from parties.job_types import JobType, resolve_job_type
from parties.wire.conversions import decode_settings
from parties.wire.v1 import party_pb2 as wire
from ssglm.results import decode_learners, decode_regressions
from ssglm.results.decode_regressions import Replies
from ssglm.results.expectiles import Expectiles
from ssglm.results.fit import Fit, Predictions, Seconds
from ssglm.results.learners import LearnerResult

type JobResult = Fit | Expectiles | LearnerResult | Predictions

DECODERS: dict[JobType, Callable[[wire.Job, Replies, Seconds], JobResult]] = {
    JobType.COLUMN_FIT: decode_regressions.decode_fit,
    JobType.COLUMN_SWEEP: decode_regressions.decode_sweep,
    JobType.COLUMN_EXPECTILE: decode_regressions.decode_expectiles,
    JobType.ROW_FIT: decode_regressions.decode_fit,
    JobType.ROW_EXPECTILE: decode_regressions.decode_expectiles,
    JobType.SUBSAMPLE: decode_learners.decode_subsample,
    JobType.BAGS: decode_learners.decode_bags,
    JobType.SELECT: decode_learners.decode_selection,
    JobType.PREDICT: decode_regressions.decode_predictions,
}


def decode_result(job: wire.Job, replies: Replies, seconds: Seconds) -> JobResult:
    return DECODERS[resolve_job_type(job)](job, replies, seconds)


def preload_modules(job: wire.Job) -> None:
    """Import SciPy while `job` runs, if its result will need the t distribution."""
    is_glm = resolve_job_type(job) in (JobType.COLUMN_FIT, JobType.COLUMN_SWEEP, JobType.ROW_FIT)
    if is_glm and decode_settings(job.fit).dispersion is None:
        import_module("scipy.special")
