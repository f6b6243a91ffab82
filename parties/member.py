"""The resources of one member that all of its jobs use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mpc.errors import InputError, PolicyError
from parties.config import LOCAL_LIMITS, Dask, Limits
from parties.failure import Failure, StateError, classify_error, log
from parties.storage.store import JobStore

if TYPE_CHECKING:  # A local dealer has no table, and never imports the libraries that read one.
    from parties.policy.enforcer import PolicyEnforcer
    from parties.storage.archive import ResultArchive
    from parties.tables.dataset import Dataset


@dataclass(frozen=True)
class MemberContext:
    """A dealer has no `datasets`. Local mode has no `enforcer`: one user holds every file."""

    name: str
    store: JobStore
    datasets: Mapping[str, Dataset]
    limits: Limits = LOCAL_LIMITS
    enforcer: PolicyEnforcer | None = None
    scratch: Path | None = None  # The spill directory for shares. None means the store's.
    dask: Dask | None = None
    workers: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Addresses, by member.

    def list_datasets(self, analyst: str) -> list[str]:
        return self.enforcer.list_datasets(analyst) if self.enforcer else list(self.datasets)

    def get_dataset(self, analyst: str, name: str) -> Dataset:
        """Return the dataset `name`, or the only one if `name` is empty.

        A dataset that `analyst` may not use is reported as nonexistent.
        """
        visible = self.list_datasets(analyst)
        if not name and len(visible) > 1:
            raise InputError(f"choose one of its datasets: {', '.join(visible)}")
        if not visible:
            raise PolicyError(f"it has no dataset for {analyst}")
        if name and name not in visible:
            listing = ", ".join(visible)
            raise PolicyError(f"it has no dataset {name[:64]!r} for {analyst}, only: {listing}")
        return self.datasets[name or visible[0]]

    def audit_event(self, event: str, analyst: str | None, **details: object) -> None:
        if self.enforcer:
            self.enforcer.record_event(event, analyst, **details)

    def audit_failure(self, event: str, analyst: str | None, **details: object) -> None:
        """Audit a refusal or failure. It releases nothing, so a failed write is only logged."""
        try:
            self.audit_event(event, analyst, **details)
        except StateError as error:
            log.error("not audited: %s", error, extra={"facts": {"analyst": analyst, **details}})

    def check_disks(self) -> None:
        if self.enforcer:
            self.enforcer.check_disks()

    def describe_failure(self, error: Exception) -> Failure:
        deployed = self.enforcer is not None
        spills_to_state = deployed and not (self.scratch or self.dask)
        return classify_error(error, deployed=deployed, spills_to_state=spills_to_state)

    def is_rate_limited(self, caller: str | None) -> bool:
        """Return whether `caller`'s audit quota is spent. Its jobs are then refused, unaudited."""
        return self.enforcer is not None and self.enforcer.audit_quota.is_exhausted(caller)

    @property
    def archive(self) -> ResultArchive | None:
        return self.enforcer.archive if self.enforcer else None
