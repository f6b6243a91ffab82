"""A deployed daemon's two logs: stderr, which never quotes a table, and private.log, which may."""

import datetime
import io
import json
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from logging.handlers import RotatingFileHandler
from pathlib import Path

from parties.failure import log


class _JsonLogFormatter(logging.Formatter):
    def __init__(self, member: str, *, private: bool) -> None:
        super().__init__()
        self._member, self._private = member, private

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "member": self._member,
            "event": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if self._private:
            line["detail"] = getattr(record, "private", "")
            if record.exc_info:
                line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _PrivateLogHandler(RotatingFileHandler):
    def __init__(self, member: str, path: Path, public: logging.Handler) -> None:
        super().__init__(path, maxBytes=10 << 20, backupCount=1, delay=True)
        self.setFormatter(_JsonLogFormatter(member, private=True))
        self.setLevel(logging.WARNING)
        self._public = public

    def handleError(self, record: logging.LogRecord) -> None:
        """Log only the cause. The default prints `record` and exceptions, which may quote data."""
        cause = getattr(sys.exception(), "strerror", None) or "internal error"
        message = f"private.log cannot be written ({cause})"
        self._public.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": message}))


class _LibraryLogHandler(logging.Handler):
    """Routes libraries' records, which may quote a table, to the private log."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != log.name:
            log.warning("warning (%s)", record.name, extra={"private": self.format(record)})


class _PrivateStderr(io.TextIOBase):
    """Replaces sys.stderr, which libraries write to through `print` and their own handlers."""

    def write(self, text: str) -> int:
        if text.strip():
            log.warning("warning (stderr)", extra={"private": text})
        return len(text)


@contextmanager
def configure_logging(member: str, state: Path | None) -> Iterator[None]:
    """In this block, Python code can write to stderr only through `log`."""
    logging.raiseExceptions = False  # A failed write to stderr has nowhere to be reported.
    public = logging.StreamHandler()
    public.setFormatter(_JsonLogFormatter(member, private=False))
    log.addHandler(public)
    log.setLevel(logging.INFO)
    if state:
        log.addHandler(_PrivateLogHandler(member, state / "private.log", public))
    logging.getLogger().addHandler(_LibraryLogHandler(logging.WARNING))
    warnings.showwarning = _log_warning
    sys.excepthook = lambda _type, error, _traceback: _log_uncaught(error)
    threading.excepthook = lambda arguments: _log_uncaught(arguments.exc_value)
    sys.unraisablehook = lambda arguments: _log_uncaught(arguments.exc_value)
    with redirect_stderr(_PrivateStderr()):
        yield


def _log_uncaught(error: BaseException | None) -> None:
    log.error("internal error (%s)", type(error).__name__, exc_info=error)


def _log_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    """Send the warning's text, which may quote a cell, only to the private log."""
    log.warning("warning (%s)", category.__name__, extra={"private": str(message)})
