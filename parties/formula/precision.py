"""Values whose stored precision differs from a constant's: float32 numbers and dates."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_ISO_DATE = re.compile(r"\d{4}(-\d\d(-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,6}0*)?)?)?)?)?)?", re.ASCII)


def is_float32(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == np.float32


def widen_decimal(values: Any) -> Any:
    """Convert float32 to the float64 of its shortest decimal: 0.2, not 0.20000000298.

    Any other value is returned unchanged.
    """
    if not is_float32(values):
        return values
    return np.array(pa.array(values).cast(pa.string()).cast(pa.float64()))


def match_precision(values: Any, other: Any) -> Any:
    """Return `values` at the precision at which they are compared with `other`."""
    if np.ndim(values) == 0:
        return values.astype(np.float32) if is_float32(other) else values
    return values if np.ndim(other) == 0 or is_float32(other) else widen_decimal(values)


def parse_date(text: str) -> np.datetime64 | None:
    """Return None unless `text` is ISO 8601 without a time zone.

    NumPy alone would read '20240301' as a year, and accept 'today' and 'NaT'.
    """
    try:
        return np.datetime64(text, "us") if _ISO_DATE.fullmatch(text) else None
    except ValueError:
        return None


def compare_dates(left: Any, right: Any) -> NDArray[np.int64]:
    """Return integers with the sign of `left - right`, for dates of any two units.

    NumPy would convert both to the finer unit, and nanoseconds overflow after the year 2262.
    """
    left_day, right_day = left.astype("datetime64[D]"), right.astype("datetime64[D]")
    days = (left_day - right_day).astype(np.int64)
    times = ((left - left_day) - (right - right_day)).astype(np.int64)
    return np.asarray(np.where(days, days, times), np.int64)
