"""A file's untyped cells, and the text operations that the readers and converters share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc.errors import InputError
from parties.read_options import DEFAULT_OPTIONS, ReadOptions, format_option_hint

# A text file's quoted NA. Trimming removes the control character, so only typing can tell.
QUOTED_NA = b"NA\x1f"
ENCODING_HINT = format_option_hint("encoding", "NAME=CODEC, such as cp1252 or utf-16")


@dataclass(frozen=True)
class RawCells:
    table: pa.Table
    # The format's decimal mark if the cells are untyped text; None for typed formats.
    decimal_mark: str | None
    unload: Callable[[], None] = lambda: None  # Evicts memory-mapped cells until the next read.
    options: ReadOptions = DEFAULT_OPTIONS
    delimiter: str | None = None  # This field and the next two describe a text file.
    has_other_decimal_mark: bool = False  # Some column contradicts `decimal_mark`.
    quotes_all_fields: bool = False

    @property
    def is_sheet(self) -> bool:
        return self.decimal_mark is not None and self.delimiter is None

    def release_memory(self) -> None:
        """Evict memory-mapped cells, and return Arrow's unused memory to the operating system."""
        self.unload()
        pa.default_memory_pool().release_unused()


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def match_regex(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, pattern)


def has_match(text: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(match_regex(text, pattern)).as_py())


def to_mask(booleans: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return a writable NumPy array, in which a null is false."""
    return np.array(booleans.fill_null(False), bool)


def trim_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `cells` as text without surrounding whitespace. Empty strings become null."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def format_times(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format `times` as in a text file, omitting a time of midnight and a zero fraction."""
    return pc.replace_substring_regex(times.cast(pa.string()), r"( 00:00:00)?(\.0+)?$", "")


def create_read_error(subject: str, error: Exception) -> InputError:
    """Return an InputError about `subject`. `error` may quote rows, so its text is private."""
    if isinstance(error, UnicodeError):
        return InputError(f"{subject} is not UTF-8 text; {ENCODING_HINT}", str(error))
    if isinstance(error, PermissionError):
        return InputError(f"{subject} cannot be read: permission denied", str(error))
    return InputError(f"{subject} cannot be read: it is damaged or in another format", str(error))
