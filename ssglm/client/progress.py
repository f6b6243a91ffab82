"""Progress of a long job, on stderr."""

import sys
import time
from collections.abc import Callable
from typing import Self

from parties.wire.v1 import party_pb2 as wire

_QUIET_SECONDS = 3.0
_LOG_SECONDS = 3.0


class ProgressReporter:
    """After `_QUIET_SECONDS`, redraws one line on a terminal, or prints periodic log lines."""

    def __init__(self, enabled: bool) -> None:
        self._started = time.monotonic()
        delay = _QUIET_SECONDS if enabled and sys.stderr else float("inf")
        self._next_report_time = self._started + delay
        self._line_width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._line_width:
            print("\r" + " " * self._line_width + "\r", end="", file=sys.stderr, flush=True)

    def report_progress(self, get_progress: Callable[[], wire.Progress]) -> None:
        now = time.monotonic()
        if now < self._next_report_time or not (progress := get_progress()).stage:
            return
        parts = [
            progress.stage,
            progress.iteration and f"iteration {progress.iteration}",
            progress.rows and f"{progress.rows:,} rows",
            progress.bytes_sent and f"{progress.bytes_sent / 1e6:,.0f} MB sent",
            f"{now - self._started:.0f} s",
        ]
        line = "ssglm: " + ", ".join(str(part) for part in parts if part)
        if sys.stderr.isatty():
            print("\r" + line.ljust(self._line_width), end="", file=sys.stderr, flush=True)
            self._line_width = max(self._line_width, len(line))
        else:
            print(line, file=sys.stderr, flush=True)
            self._next_report_time = now + _LOG_SECONDS
