"""The assignment of a job's roles to members, and the part of the job that each member receives."""

import hashlib

from mpc.errors import InputError
from mpc.roles import Roles
from parties.job_types import JobType, resolve_job_type
from parties.wire.v1 import party_pb2 as wire

DEALER_SUFFIX = " (dealer)"  # Marks the second role of a data party that is also the dealer.


def assign_roles(job: wire.Job) -> Roles:
    parties, dealer = tuple(job.parties), job.dealer
    # Only a site that scores its own rows may be a job's single party.
    if len(parties) < 2 and (dealer or not parties or resolve_job_type(job) is not JobType.PREDICT):
        raise InputError("a job needs at least two parties")
    roles = Roles(parties, dealer + DEALER_SUFFIX if dealer in parties else dealer or None)
    if dealer in roles.holders:
        raise InputError(f"{dealer} holds shares, so it may not also deal: it would know the masks")
    return roles


def get_member_name(role: str) -> str:
    return role.removesuffix(DEALER_SUFFIX)


def list_members(job: wire.Job) -> list[str]:
    return list(dict.fromkeys([*job.parties, *filter(None, [job.dealer])]))


def list_lane_peers(role: str, roles: Roles) -> list[str]:
    """Return the roles that `role` links to in a lane, where every message involves a holder."""
    peers = roles.all_roles if role in roles.holders else roles.holders
    return [peer for peer in peers if peer != role]


def redact_job(member: str, job: wire.Job) -> wire.Job:
    """Return `job` as `member` receives it: an outside dealer gets no dataset or column name."""
    if member in job.parties:
        return job
    redacted = wire.Job()
    redacted.CopyFrom(job)
    redacted.ClearField("datasets")
    if job.HasField("fit"):
        redacted.fit.ClearField("model")
    return redacted


def compute_job_digest(job: wire.Job, analyst: str, first_member: str, second_member: str) -> bytes:
    """Hash `analyst` and the fields of `job` that both members receive."""
    common = redact_job(first_member, redact_job(second_member, job))
    return hashlib.sha256(common.SerializeToString(deterministic=True) + analyst.encode()).digest()


def format_job_title(job: wire.Job) -> str:
    try:
        job_type = resolve_job_type(job)
    except InputError:  # A job that was refused for this reason is still listed.
        return "unknown"
    if job_type is JobType.PREDICT:
        return f"{job_type.title} for {job.predict.to} with {job.predict.model.hex()}"
    return f"{job_type.title} {job.fit.model.formula}".strip()
