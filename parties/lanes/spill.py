"""An ArrayStore that keeps arrays in memory up to a budget, and the rest in an unlinked file."""

import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from mpc.lanes import store_in_memory
from mpc.ring import RingArray
from parties.failure import wrap_scratch_errors


class SpillStore:
    """Serves one job in one process. The OS frees the file however the process ends."""

    def __init__(self, budget: int, scratch: Path) -> None:
        self._free_bytes, self._scratch = budget, scratch
        self._freed: deque[int] = deque()  # A finaliser may run anywhere, so it takes no lock.
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._end = 0

    def store_array(self, elements: RingArray) -> Callable[[], RingArray]:
        with self._lock:
            while self._freed:
                self._free_bytes += self._freed.pop()
            if elements.nbytes <= self._free_bytes:
                self._free_bytes -= elements.nbytes
                loader = store_in_memory(elements)
                weakref.finalize(loader, self._freed.append, elements.nbytes)
                return loader
            start = self._end
            self._end += elements.nbytes
            file = self._file = self._file or self._create_file()
        shape, dtype, size = elements.shape, elements.dtype, elements.nbytes
        data = np.ascontiguousarray(elements).reshape(-1).view(np.uint8).data
        with wrap_scratch_errors():
            written = 0
            while written < size:
                written += os.pwrite(file.fileno(), data[written:], start + written)

        def read_array() -> RingArray:
            return np.ndarray(shape, dtype, os.pread(file.fileno(), size, start))

        return read_array

    def close(self) -> None:
        """Requires: no lane is running."""
        if self._file:
            self._file.close()

    def _create_file(self) -> IO[bytes]:
        """The private directory is needed only until the file is open."""
        with (
            wrap_scratch_errors(),
            tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as directory,
        ):
            return tempfile.TemporaryFile(buffering=0, dir=directory)
