"""Chunks that a daemon passes to its Dask workers, as Parquet files in a shared directory."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mpc.lane_runner import RowReader
from mpc.lanes import rebase_slice, split_range
from mpc.precision import GROUP_ROWS
from mpc.ring import RingArray, Shape
from mpc.shape_only import ShapeOnlyArray, create_shape_only
from parties.failure import wrap_scratch_errors


def write_partition(path: Path, reader: RowReader[RingArray], chunk: slice) -> RowReader[RingArray]:
    """Write `chunk` with GROUP_ROWS rows per row group, and return a reader of the file."""
    groups = map(reader, split_range(chunk, GROUP_ROWS))
    elements = next(groups)
    shape, dtype = elements.shape[:-1], elements.dtype
    if isinstance(elements, ShapeOnlyArray) or not elements.size:
        return partial(_read_shape_only, shape, dtype)
    first = _build_table(elements)
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    with (
        wrap_scratch_errors(),
        path.open("xb") as file,
        pq.ParquetWriter(file, first.schema, **options) as writer,
    ):
        writer.write_table(first)
        for elements in groups:
            writer.write_table(_build_table(elements))
    return _Partition(path, chunk.start, shape, dtype)


@dataclass(frozen=True)
class _Partition:
    path: Path
    origin: int
    shape: Shape
    dtype: np.dtype[Any]

    def __call__(self, rows: slice) -> RingArray:
        rows = rebase_slice(rows, self.origin)
        groups = range(rows.start // GROUP_ROWS, -(-rows.stop // GROUP_ROWS))
        with pq.ParquetFile(self.path) as file:
            table = file.read_row_groups(groups, use_threads=False)
        selected = rebase_slice(rows, groups.start * GROUP_ROWS)
        columns = [
            np.frombuffer(column.combine_chunks().buffers()[1], self.dtype, len(column))[selected]
            for column in table.columns
        ]
        return np.stack(columns).reshape(*self.shape, rows.stop - rows.start)


def _build_table(elements: RingArray) -> Any:
    dtype, row_count = elements.dtype, elements.shape[-1]
    arrow_type = pa.from_numpy_dtype(dtype) if dtype.kind in "uif" else pa.binary(dtype.itemsize)
    columns = [
        pa.Array.from_buffers(arrow_type, row_count, [None, pa.py_buffer(column.view(np.uint8))])
        for column in np.ascontiguousarray(elements).reshape(-1, row_count)
    ]
    return pa.table(columns, [str(k) for k in range(len(columns))])


def _read_shape_only(shape: Shape, dtype: np.dtype[Any], rows: slice) -> RingArray:
    return create_shape_only((*shape, rows.stop - rows.start), dtype)
