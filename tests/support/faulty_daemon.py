"""`ssglm serve` with injected faults, each switched on by a file beside its configuration.

NAME.full has a regular expression: opening a matching path for writing fails with ENOSPC.
NAME.kill makes the daemon kill itself just after it logs `done`.
SIGUSR1 sends SECRET down every Python path to stderr.
"""

import errno
import logging
import os
import re
import signal
import sys
import threading
import warnings
from pathlib import Path

from ssglm.cli import main

SECRET = "person17 earns 51234"


def fail_writes(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        switch = Path(sys.argv[-1]).with_suffix(".full")
        if switch.exists() and re.search(switch.read_text(), str(arguments[0])):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class KillWhenDone(logging.Handler):
    def emit(self, record):
        if record.msg == "done" and Path(sys.argv[-1]).with_suffix(".kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)


def raise_secret(*_):
    raise ValueError(SECRET)


def emit_secret(*_):
    thread = threading.Thread(target=raise_secret)
    thread.start()
    thread.join()
    type("FailingFinalizer", (), {"__del__": raise_secret})()
    warnings.warn(SECRET, stacklevel=1)
    logging.getLogger("library").error(SECRET)
    print(SECRET, file=sys.stderr)
    logging.getLogger("ssglm.party").info("emitted")


if __name__ == "__main__":
    sys.addaudithook(fail_writes)
    logging.getLogger("ssglm").addHandler(KillWhenDone())
    signal.signal(signal.SIGUSR1, emit_secret)
    sys.exit(main())
