"""Paths and atomic writes of job outputs. File names derive from job IDs, never from user input."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_PROBE_BYTES = 1 << 16


@dataclass(frozen=True)
class JobStore:
    directory: Path

    def __post_init__(self) -> None:
        self.directory.mkdir(mode=0o700, exist_ok=True)

    def get_shard_path(self, model_id: bytes) -> Path:
        return self.directory / f"{model_id.hex()}.ssglm.json"

    def get_predictions_path(self, job_id: bytes) -> Path:
        return self.directory / f"{job_id.hex()}.parquet"

    def get_job_paths(self, job_id: bytes) -> tuple[Path, ...]:
        return self.get_shard_path(job_id), self.get_predictions_path(job_id)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    path = path.resolve()
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_directory(directory: Path) -> None:
    """Make the names of the new files in `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def probe_directory(directory: Path, offset: int = 0) -> None:
    """Raise OSError unless a file in `directory` can grow beyond `offset` bytes."""
    with tempfile.TemporaryFile(dir=directory) as file:
        file.seek(offset)
        file.write(os.urandom(_PROBE_BYTES))  # A file system may store zeros in no space.
