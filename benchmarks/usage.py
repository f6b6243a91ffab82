"""The CPU time and memory of the processes that this one has started."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.2


def get_children_cpu():
    """Return the CPU seconds of all child processes, running or ended."""
    ended = os.times()
    running = psutil.Process().children(recursive=True)
    return (
        ended.children_user + ended.children_system + sum(sum(p.cpu_times()[:4]) for p in running)
    )


def get_children_peaks():
    """Return each running child's peak memory in bytes, by process ID. Linux only."""
    peaks = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            status = Path(f"/proc/{child.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+) kB", status):
                peaks[child.pid] = int(found[1]) * 1024
    return peaks


class PeakWatch:
    """Keeps `get_children_peaks` of processes that end inside a `with` block, oldest first.

    It misses any growth in a process's last fifth of a second.
    """

    def __enter__(self):
        self.peaks, self._ended = {}, threading.Event()
        self._thread = threading.Thread(target=self._poll_peaks)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._ended.set()
        self._thread.join()

    def _poll_peaks(self):
        while not self._ended.wait(_POLL_SECONDS):
            self.peaks |= dict(sorted(get_children_peaks().items()))
