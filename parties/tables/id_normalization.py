"""Normalisation of IDs that different tools format differently: `1001.0` becomes `1001`.

Each party normalises independently. A value's key therefore depends only on that value wherever
possible, so that two tables which write an ID identically match, whatever their other rows are.
"""

from contextlib import suppress
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from mpc.errors import InputError
from parties.read_options import ReadOptions, format_option_hint
from parties.tables.cells import is_text, match_regex, trim_text

_EXACT_DOUBLE_LIMIT = 2**53
# Every spelling that is normalised has one of these bytes. The last two start Unicode marks.
_MARKER_BYTES = b".,+:' \xc2\xe2"
_OTHER_THOUSANDS_MARKS = "['\u2019 \u00a0\u202f]"
_NUMBER_OR_TIMESTAMP = rf"^[-+]?\d([-+\d.,:_eETZ]|{_OTHER_THOUSANDS_MARKS})*$"
# `1E5` and `12e3` are alphanumeric codes: a number has a signed exponent or a decimal mark.
_SCIENTIFIC = r"^-?\d+(([.,]\d+)?[eE]\+\d{1,3}|\.\d+E\d\d?)$"
_TIMESTAMP = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?"
_UTC_OFFSET = r"(Z|[-+]\d\d(:?\d\d)?)"


def normalize_ids(
    ids: pa.ChunkedArray, name: str, options: ReadOptions, decimal_mark: str | None
) -> pa.ChunkedArray | None:
    """Return each ID's key, or None if the IDs need no normalisation."""
    column_type = options.types.get(name)
    if pa.types.is_dictionary(ids.type):
        ids = ids.cast(ids.type.value_type)
    if pa.types.is_timestamp(ids.type):
        return format_timestamps(ids)
    if pa.types.is_decimal(ids.type):
        with suppress(pa.ArrowInvalid):
            return trim_text(ids.cast(pa.decimal256(76, 0)))
        ids = trim_text(ids)
    if column_type == "text" or not (is_text(ids.type) or pa.types.is_binary(ids.type)):
        return None
    if not (column_type or options.thousands or options.date_format or _has_marker_byte(ids)):
        return None
    labels = trim_text(ids)
    keys = _parse_dates(labels, name, options)
    if pc.any(match_regex(keys, _NUMBER_OR_TIMESTAMP)).as_py():
        keys = _normalize_timestamps(keys)
        keys = _normalize_integers(keys, name, options, decimal_mark or ".")
    if keys.equals(labels):
        return None
    key_count = pc.count_distinct(keys).as_py()
    if key_count < len(keys) and key_count < pc.count_distinct(labels).as_py():
        raise InputError(
            f"the ID column {name!r} has duplicate IDs in different spellings, such as 7 and 7.0; "
            f"if they are distinct codes, {format_type_hint(name, 'text')}"
        )
    return keys


def format_type_hint(name: str, column_type: str) -> str:
    return format_option_hint("types", f"NAME:{name}={column_type}")


def should_pad_ids(name: str, options: ReadOptions) -> bool:
    """Return whether numeric IDs take the leading zeros that their display format adds."""
    if name not in options.types:
        raise InputError(
            f"the ID column {name!r} holds numbers whose format shows leading zeros, so 007 may "
            f"mean '007' or 7; to keep the zeros, {format_type_hint(name, 'text')}; "
            "to drop them, use the type 'number'"
        )
    return options.types[name] == "text"


def format_timestamps(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format `times` identically in every unit. A zoned one is its UTC instant, suffixed `Z`."""
    text = times.cast(pa.timestamp(times.type.unit)).cast(pa.large_string())
    text = _shorten_timestamps(text)
    return pc.replace_substring_regex(text, r"(.)$", r"\1Z") if times.type.tz else text


def _shorten_timestamps(text: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    return pc.replace_substring_regex(text, r" 00:00:00$", "")


def _has_marker_byte(ids: pa.ChunkedArray) -> bool:
    """Scan the raw buffers, which is much faster than a regular expression on each value."""
    for chunk in ids.chunks:
        for buffer in filter(None, chunk.buffers()[1 if ids.type == pa.string_view() else 2 :]):
            data = buffer.to_pybytes()
            if any(byte in data for byte in _MARKER_BYTES):
                return True
    return False


def _parse_dates(text: pa.ChunkedArray, name: str, options: ReadOptions) -> pa.ChunkedArray:
    """Apply `date_format` if every ID has that format."""
    if options.date_format is None or options.types.get(name) == "number":
        return text
    import pandas as pd

    is_zoned = "%z" in options.date_format
    try:
        times = pd.to_datetime(text.to_pandas(), format=options.date_format, utc=is_zoned)
    except ValueError as error:
        if options.types.get(name) == "date":
            message = f"the ID column {name!r} has values that do not match date_format"
            raise InputError(message, str(error)) from None
        return text
    return format_timestamps(pa.chunked_array([pa.array(times)]))


def _normalize_timestamps(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert ISO 8601 `text` to the format of `format_timestamps`."""
    if not pc.any(match_regex(text, _TIMESTAMP)).as_py():
        return text
    for suffix, zone in (("", None), (_UTC_OFFSET, "UTC")):
        is_timestamp = match_regex(text, f"{_TIMESTAMP}{suffix}$")
        selected = pc.if_else(is_timestamp, text, None)
        for unit in ("us", "ns"):  # Microseconds reach the year 9999; nanoseconds have 9 digits.
            with suppress(pa.ArrowInvalid):
                times = selected.cast(pa.timestamp(unit, zone))
                text = pc.if_else(is_timestamp, format_timestamps(times), text)
                break
    return text


def _normalize_integers(
    text: pa.ChunkedArray, name: str, options: ReadOptions, decimal_mark: str
) -> pa.ChunkedArray:
    """Remove thousands marks, a zero fraction and an exponent. `1.10` and `007` do not change."""
    for mark in _list_thousands_marks(text, options, decimal_mark):
        is_grouped = match_regex(text, rf"^-?[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]00?)?$")
        if pc.any(is_grouped).as_py():
            ungrouped = pc.replace_substring_regex(text, rf"{mark}(\d{{3}})", r"\1")
            text = pc.if_else(is_grouped, ungrouped, text)
    has_zero_fraction = match_regex(text, r"^-?\d+[.,]0+$")
    if pc.any(has_zero_fraction).as_py():
        integers = pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".,")
        text = pc.if_else(has_zero_fraction, integers, text)
        _check_not_rounded(text.filter(has_zero_fraction), name)
    text = _expand_exponents(text, name)
    if options.types.get(name) == "number":
        text = pc.replace_substring_regex(text, r"^(?:\+|(-))?0*(\d+)$", r"\1\2")
    return text


def _list_thousands_marks(
    text: pa.ChunkedArray, options: ReadOptions, decimal_mark: str
) -> list[str]:
    """Return patterns. `12.000` is 12 only if every ID has that fraction, as `%.3f` writes them."""
    patterns = [_OTHER_THOUSANDS_MARKS, *["_"] * (options.thousands == "_")]
    for mark in ".,":
        is_decimal = pc.all(pc.ends_with(text, f"{mark}000")).as_py() and (
            (mark == (options.decimal or decimal_mark) and mark != options.thousands)
            or pc.any(match_regex(text, r"\d{4}")).as_py()
        )
        if not is_decimal:
            patterns.append(f"[{mark}]")
    return patterns


def _check_not_rounded(integers: pa.ChunkedArray, name: str) -> None:
    """Reject `integers` past 2^53 that are all exact doubles: a tool has rounded them."""
    long_integers = integers.filter(pc.greater(pc.binary_length(integers), 15)).to_pylist()
    large = [number for number in map(Decimal, long_integers) if abs(number) >= _EXACT_DOUBLE_LIMIT]
    if large and all(number == Decimal(float(number)) for number in large):
        raise _create_rounding_error(name, "floating-point notation past 2^53", str(large[0]))


def _expand_exponents(text: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    is_scientific = match_regex(text, _SCIENTIFIC).fill_null(False)
    if not pc.any(is_scientific).as_py():
        return text
    plain_lengths = pc.binary_length(text.filter(match_regex(text, r"^[1-9]\d*$")))
    max_plain_digits = pc.max(plain_lengths).as_py() or 0
    expanded = []
    for literal in text.filter(is_scientific).to_pylist():
        number = Decimal(literal.replace(",", "."))
        if number != int(number):
            expanded.append(literal)
        elif _is_lossless(literal, number, max_plain_digits):
            expanded.append(str(int(number)))
        else:
            raise _create_rounding_error(name, "scientific notation, such as 1.23457E+11", literal)
    replacements = pa.array(expanded, text.type)
    return pa.chunked_array(
        [pc.replace_with_mask(text.combine_chunks(), is_scientific.combine_chunks(), replacements)]
    )


def _is_lossless(literal: str, number: Decimal, max_plain_digits: int) -> bool:
    """Return whether the zeros that the exponent implies are the ID's own digits.

    R uses `e+` only where that is exact and shorter, and Java's unsigned exponent is always exact.
    Excel (`E+`, from 12 digits) and printf's `%g` round every long number to 6 digits.
    """
    digit_count = number.adjusted() + 1
    if abs(number) >= _EXACT_DOUBLE_LIMIT:
        return False
    if len(number.as_tuple().digits) >= digit_count or "+" not in literal:
        return True
    if "E" in literal and digit_count >= 12:
        return False
    significant_count = len(number.normalize().as_tuple().digits)
    is_from_r = "e" in literal and len(literal) < digit_count and significant_count <= 4
    return is_from_r or significant_count <= 2 or digit_count <= max_plain_digits


def _create_rounding_error(name: str, notation: str, example: str) -> InputError:
    return InputError(
        f"the ID column {name!r} has IDs in {notation}, which loses digits; export the IDs as "
        f"text or, if they are codes, {format_type_hint(name, 'text')}",
        f"the first is {example!r}",
    )
