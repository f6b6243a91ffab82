"""Spilling of a large table's cells, or a job's frame, to an anonymous memory-mapped file."""

import ctypes
import mmap
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from parties.failure import wrap_scratch_errors
from parties.tables.cells import RawCells

if TYPE_CHECKING:
    import pandas as pd

_MAX_MEMORY_BYTES = 1 << 27
_MAX_FRAME_BYTES = 1 << 28  # A frame is read several times.


def concatenate_cells(chunks: Iterator[RawCells], scratch: Path | None) -> RawCells:
    """Concatenate one or more `chunks`. Past _MAX_MEMORY_BYTES, spill them to `scratch`."""
    buffered, size = deque[pa.Table](), 0
    for cells in chunks:
        buffered.append(cells.table)
        size += cells.table.get_total_buffer_size()
        if size > _MAX_MEMORY_BYTES:
            return _spill_cells(cells, buffered, chunks, scratch)
    return replace(cells, table=pa.concat_tables(buffered))


def _spill_cells(
    template: RawCells,
    buffered: deque[pa.Table],
    remaining: Iterator[RawCells],
    scratch: Path | None,
) -> RawCells:
    with wrap_scratch_errors():
        file = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
    with file:
        with wrap_scratch_errors():
            writer = pa.ipc.new_stream(file, template.table.schema)
            while buffered:
                writer.write_table(buffered.popleft())
        for cells in remaining:
            with wrap_scratch_errors():
                writer.write_table(cells.table)
        with wrap_scratch_errors():
            writer.close()
            mapped, unload = _map_file(file)
    table = pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
    return replace(template, table=table, unload=unload)


def spill_frame(
    frame: pd.DataFrame, scratch: Path | None
) -> tuple[pd.DataFrame, Callable[[], None]]:
    """Move a large `frame`'s numeric columns to disk. Return the frame and an unload callback."""
    import pandas as pd

    dtypes = {
        str(name): dtype for name, dtype in frame.dtypes.items() if dtype in ("float64", "int64")
    }
    if 8 * len(frame) * len(dtypes) <= _MAX_FRAME_BYTES:
        return frame, lambda: None
    with wrap_scratch_errors(), tempfile.TemporaryFile(dir=scratch) as file:
        for name in dtypes:
            file.write(np.ascontiguousarray(frame.pop(name)).data)
        file.flush()
        mapped, unload = _map_file(file)
    columns: dict[str, Any] = {name: frame.pop(name).array for name in map(str, [*frame])}
    for name, values in zip(dtypes, np.frombuffer(mapped).reshape(len(dtypes), -1), strict=True):
        columns[name] = values.view(dtypes[name])
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc retains freed memory.
        trim(0)
    return pd.DataFrame(columns, frame.index, copy=False), unload


def _map_file(file: IO[bytes]) -> tuple[mmap.mmap, Callable[[], None]]:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return mapped, partial(mapped.madvise, mmap.MADV_DONTNEED)
