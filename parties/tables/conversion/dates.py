"""Parses a column of dates and times, and converts between instants and local times."""

from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parties.read_options import format_option_hint
from parties.tables.cells import has_match, match_regex, to_mask
from parties.tables.conversion.errors import reject_cells

ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?$"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:(?:[T :,_]+| at )(?P<hour>\d\d?)[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<second>\d\d)(?:[.,:](?P<fraction>\d+))?)? ?(?:(?P<period>[ap])\.?m\.?)?)?"
    r"(?: ?(?:Z|UTC|GMT|[A-Z]{1,2}[SDE]T))?(?: ?[-+]\d\d(?::?\d\d)?)?(?:\[[\w/+-]+\])?"
)
_UTC_OFFSET = (
    r"(?::|[T ]\d\d?\.)\d\d[^-+]*(?P<sign>[-+])(?P<hour>\d\d):?(?P<minute>\d\d)?(?:\[.*\])?$"
)
_NUMERIC_LAYOUT = rf"(?P<day>\d\d?)[-/. ] ?(?P<month>\d\d?)[-/. ] ?{_YEAR}\.?"  # Or month first.
_LAYOUTS = (
    rf"(?P<year>\d{{4}})[-/.年] ?(?P<month>\d\d?|{_MONTH})[-/.月] ?{_DAY}[.日]?",
    _NUMERIC_LAYOUT,
    rf"{_DAY}(?: of)?[-/. ]*(?P<month>{_MONTH})[-/., ]*{_YEAR}",
    rf"(?P<month>{_MONTH})[-/. ]*{_DAY}[-/., ]+{_YEAR}",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
)
_DATE_LIKE = (
    rf"(?i)^(?:\pL+\.?,? +)??(?:\d{{4}}[-/.年] ?(\d\d?|{_MONTH})[-/.月] ?\d\d?"
    rf"|\d\d?[-/. ]+(\d\d?|(de )?\pL{{3,}}( de)?)[-/., ]+\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?-(\d\d?|\pL{{3}})-\d\d|\d\d\.\d\d\.\d\d|\d\d\pL{{3}}\d{{4}})(\D|$)"
    rf"|^{_WEEKDAY}(\d\d?(st|nd|rd|th)?( of)?[-/. ]*{_MONTH}([-/., ]*\d|$)|{_MONTH}[-/., ]*\d)"
    rf"|^(19|20)\d\d([-/M](0[1-9]|1[0-2])$|[-/ ]?{_MONTH}\d*$|-?W\d\d|\d{{4}}[T ]\d\d)"
    r"|^\d\d?[-/](19|20)\d\d$"
)
_HINT = format_option_hint("date_format", "'NAME=%d/%m/%Y'")
_SAMPLE_SIZE = 100


def is_temporal(distinct: pa.Array, counts: NDArray[np.intp]) -> bool:
    """Return whether most cells resemble dates. `counts` has each `distinct` value's frequency."""
    return bool(2 * counts[to_mask(match_regex(distinct, _DATE_LIKE))].sum() > counts.sum())


def matches_date_format(text: pa.ChunkedArray, date_format: str) -> bool:
    """Return whether most of a sample has `date_format`. strptime alone accepts 2411 as %y%m%d."""
    sample = text.drop_null()[:_SAMPLE_SIZE].to_pylist()
    count = sum(
        (time := _parse_time(cell, date_format)) is not None
        and (not cell.isdigit() or time.strftime(date_format) == cell)
        for cell in sample
    )
    return 2 * count > len(sample)


def _parse_time(cell: str, date_format: str) -> datetime | None:
    try:
        return datetime.strptime(cell, date_format).replace(tzinfo=None)
    except ValueError:
        return None


def parse_dates(text: pa.ChunkedArray, date_format: str | None) -> pa.ChunkedArray:
    """Parse trimmed `text`, all in one layout, into local times. Raises InvalidCellsError."""
    if date_format and matches_date_format(text, date_format):
        times = [cell and _parse_time(cell, date_format) for cell in text.to_pylist()]
        parsed = pa.chunked_array([times], pa.timestamp("us"))
        is_invalid = pc.and_(text.is_valid(), parsed.is_null())
        reject_cells(is_invalid, f"value(s) that are not dates in date_format {date_format!r}")
        return parsed
    sample = text.drop_null()[:_SAMPLE_SIZE]
    if has_match(sample, ISO_DATE):
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.timestamp("us"))
    patterns = {layout: rf"(?i)^{_WEEKDAY}{layout}{_TIME}$" for layout in _LAYOUTS}
    layout = max(patterns, key=lambda key: to_mask(match_regex(sample, patterns[key])).sum())
    text = pc.replace_substring_regex(text, r"\p{Zs}+", " ")
    parts = pc.extract_regex(text, patterns[layout])
    reject_cells(
        pc.and_(text.is_valid(), parts.is_null()),
        f"value(s) that are not dates in one known layout; use the column only in C(), or {_HINT}",
    )
    present = to_mask(text.is_valid())
    year, month, day = (_get_integers(parts, name) for name in ("year", "month", "day"))
    is_short_year = to_mask(match_regex(pc.struct_field(parts, "year"), r"^\d\d$"))
    if layout == _NUMERIC_LAYOUT and not _is_day_first(text, day, month, date_format):
        day, month = month, day
    elif layout == _NUMERIC_LAYOUT and is_short_year.any() and not date_format:
        is_day_last = (day < 28) & (year >= 1) & (year <= 31) | (day > 31)
        if is_day_last[present].all() and not has_match(text, r"^\d\d?\.|^\d\D"):
            reject_cells(present, f"date(s) that may start with the day or the year; {_HINT}")
    reject_cells(
        is_short_year & (year >= 40) & (year < 69),
        f"date(s) whose century is ambiguous; write four-digit years, or {_HINT}",
    )
    year = year + is_short_year * np.where(year < 69, 2000, 1900)

    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    microseconds, is_valid = _get_time_of_day(parts)
    is_valid &= (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    reject_cells(present & ~is_valid, f"impossible date(s) or time(s); correct them, or {_HINT}")
    return pa.chunked_array([pa.array(days.astype("datetime64[us]") + microseconds, mask=~present)])


def parse_utc_offsets(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return each time's offset from UTC, which is 0 unless it is written; None if none is."""
    if not has_match(text, _UTC_OFFSET):
        return None
    parts = pc.extract_regex(text, _UTC_OFFSET)
    minutes = 60 * _get_integers(parts, "hour") + _get_integers(parts, "minute")
    minutes[to_mask(match_regex(pc.struct_field(parts, "sign"), "-"))] *= -1
    return pa.chunked_array([minutes.astype("timedelta64[m]").astype("timedelta64[us]")])


def convert_to_wall_clock(instants: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the local times of `instants` in their time zone."""
    local = pc.local_timestamp(instants)
    # Arrow applies no daylight saving time after 2037. Python's datetime ends with 9999.
    years = pc.year(local)
    is_late = pc.and_(pc.greater(years, 2036), pc.less(years, 9999))
    if pc.any(is_late).as_py():
        late_times = pc.if_else(is_late, instants, None).to_pandas().dt.tz_localize(None)
        local = pc.if_else(is_late, pa.array(late_times, local.type), local)
    return local.cast(pa.timestamp("us"), safe=False)


def _get_integers(parts: pa.ChunkedArray, name: str) -> NDArray[np.int64]:
    """Return a field of the match as integers: 0 where it is absent, and 1 for January."""
    field = pc.struct_field(parts, name).fill_null("")
    if name == "fraction":
        field = pc.utf8_rpad(pc.utf8_slice_codeunits(field, 0, 6), 6, "0")
    if name == "month":
        abbreviations = pc.utf8_lower(pc.utf8_slice_codeunits(field, 0, 3))
        numbers = pc.add(pc.index_in(abbreviations, pa.array(_MONTHS)), 1)
        field = pc.coalesce(numbers.cast(field.type), field)
    return np.asarray(pc.utf8_lpad(field, 1, "0").cast(pa.int64()))


def _get_time_of_day(parts: pa.ChunkedArray) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the microseconds since midnight, and whether each time is valid."""
    hour, minute, second, fraction = (
        _get_integers(parts, name) for name in ("hour", "minute", "second", "fraction")
    )
    period = pc.struct_field(parts, "period")
    is_am, is_pm = (to_mask(match_regex(period, pattern)) for pattern in ("(?i)a", "(?i)p"))
    is_valid = (hour <= np.where(is_am | is_pm, 12, 23)) & (minute < 60) & (second < 60)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    return ((hour * 60 + minute) * 60 + second) * 10**6 + fraction, is_valid


def _is_day_first(
    text: pa.ChunkedArray,
    first: NDArray[np.int64],
    second: NDArray[np.int64],
    date_format: str | None,
) -> bool:
    """Decide between d/m/y and m/d/y. `date_format` decides if it starts with one and has both."""
    date_format = date_format or ""
    if "%d" in date_format and "%m" in date_format and date_format.startswith(("%d", "%m")):
        return date_format.startswith("%d")
    if (first > 12).any() or (second > 12).any():
        return bool((first > 12).sum() >= (second > 12).sum())
    if has_match(text, r"^\D*\d\d?[-/ ]"):  # With points, the day is first by convention.
        reject_cells(first != second, f"date(s) that may start with the day or the month; {_HINT}")
    return True
