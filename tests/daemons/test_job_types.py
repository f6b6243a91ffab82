"""Job types: their resolution, their tasks' imports, and the proto fields of their settings."""

import subprocess
import sys
from dataclasses import fields

import pytest

from mpc.errors import InputError
from mpc.models.learners.registry import LEARNERS
from mpc.models.spec.settings import Settings
from parties.job_types import JobType, resolve_job_type
from parties.jobs.tasks import load_task_class
from parties.placement import format_job_title
from parties.wire.v1 import party_pb2 as wire

JOBS = {
    JobType.COLUMN_FIT: {"fit": {}},
    JobType.COLUMN_SWEEP: {"fit": {"settings": {"powers": [1.2, 1.4, 1.6]}}},
    JobType.COLUMN_EXPECTILE: {"fit": {"settings": {"taus": [0.5]}}},
    JobType.ROW_FIT: {"fit": {"sites": {}}},
    JobType.ROW_EXPECTILE: {"fit": {"sites": {}, "settings": {"taus": [0.5]}}},
    JobType.SUBSAMPLE: {"fit": {"sites": {"subsample": {}}}},
    JobType.BAGS: {"fit": {"sites": {"bags": {}}}},
    JobType.SELECT: {"fit": {"sites": {"select": {}}}},
    JobType.PREDICT: {"predict": {}},
}


@pytest.mark.parametrize("job_type", JobType)
def test_every_job_type_resolves_and_has_a_complete_task(job_type):
    assert resolve_job_type(wire.Job(**JOBS[job_type])) is job_type
    assert not load_task_class(job_type).__abstractmethods__


def test_unknown_job_is_refused_but_has_a_title():
    with pytest.raises(InputError, match="no task that this release knows"):
        resolve_job_type(wire.Job())
    assert format_job_title(wire.Job()) == "unknown"


def test_dealer_imports_no_table_library_and_optimisers_only_for_learners():
    code = """
import sys
import parties.service.child
from parties.jobs.tasks import JobType, load_task_class, preload_tasks
preload_tasks(has_tables=False)
assert "scipy.optimize" not in sys.modules
for job_type in JobType:
    load_task_class(job_type)
assert not {"pandas", "pyarrow", "formulaic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_settings_and_options_have_the_same_fields_as_their_messages():
    learners = wire.Sites.DESCRIPTOR.oneofs_by_name["learner"].fields
    assert {field.name for field in learners} == set(LEARNERS)
    pairs = [(LEARNERS[field.name], field.message_type) for field in learners]
    for cls, message in [(Settings, wire.Settings.DESCRIPTOR), *pairs]:
        assert {field.name for field in fields(cls)} == set(message.fields_by_name)
