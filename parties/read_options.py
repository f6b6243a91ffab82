"""Options that specify how a table file is parsed, where its contents are ambiguous."""

import codecs
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Literal

from mpc.errors import InputError
from mpc.validation import one_of, validate_fields

ColumnType = Literal["number", "text", "date", "boolean"]
DECIMAL_MARKS = (".", ",")
THOUSANDS_MARKS = (",", ".", " ", "'", "_", "")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a dataset key, an argument of `Federation.local` and a command option."""

    encoding: str | None = None  # A Python codec name. The default for text files is UTF-8.
    decimal: Annotated[str, one_of(DECIMAL_MARKS)] | None = None
    thousands: Annotated[str, one_of(THOUSANDS_MARKS)] | None = None  # "" means no mark.
    date_format: str | None = None  # In strptime syntax.
    missing: tuple[str, ...] | None = None  # Replaces the default missing-value marks.
    types: dict[str, ColumnType] = field(default_factory=dict)  # By column name.

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError, ValueError:
                raise InputError(f"encoding {self.encoding!r} is not a known text codec") from None
        if self.decimal is not None and self.decimal == self.thousands:
            raise InputError(f"decimal and thousands must differ, but both are {self.decimal!r}")
        if self.date_format is not None and not _is_date_format(self.date_format):
            raise InputError(
                "date_format must use strptime codes and include the year, such as '%d/%m/%Y', "
                f"not {self.date_format!r}"
            )


def format_option_hint(key: str, example: str) -> str:
    """Return the end of an error message that names the setting `key` in every interface."""
    flag = {"types": "--type"}.get(key, "--" + key.replace("_", "-"))
    return f"set `{key}` in the SDK or the dataset's configuration, or give {flag} {example}"


def _is_date_format(date_format: str) -> bool:
    try:
        example = datetime(2001, 2, 3, tzinfo=UTC).strftime(date_format.replace("%-", "%"))
        return datetime.strptime(example, date_format).year == 2001
    except ValueError, re.PatternError:
        return False


DEFAULT_OPTIONS = ReadOptions()
