"""Parses a column of numbers, with thousands marks, decimal commas, percent signs or a currency."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parties.read_options import ReadOptions, format_option_hint
from parties.tables.cells import RawCells, has_match, match_regex, to_mask
from parties.tables.conversion.errors import reject_cells

# ISO 4217, without the codes that are common English words.
_CURRENCY_CODES = (
    "AED|AFN|AMD|AOA|ARS|AUD|AZN|BAM|BBD|BDT|BGN|BHD|BIF|BMD|BND|BOB|BRL|BSD|BTN|BWP|BYN|BZD|CAD|"
    "CDF|CHF|CLP|CNH|CNY|COP|CRC|CVE|CZK|DJF|DKK|DOP|DZD|EGP|ERN|ETB|EUR|FJD|GBP|GEL|GHS|GMD|GNF|"
    "GTQ|GYD|HKD|HNL|HRK|HTG|HUF|IDR|ILS|INR|IQD|IRR|ISK|JMD|JOD|JPY|KES|KGS|KHR|KMF|KRW|KWD|KYD|"
    "KZT|LAK|LBP|LKR|LRD|LSL|LYD|MAD|MDL|MGA|MKD|MMK|MNT|MRU|MUR|MVR|MWK|MXN|MYR|MZN|NAD|NGN|NIO|"
    "NOK|NPR|NZD|OMR|PAB|PEN|PGK|PHP|PKR|PLN|PYG|QAR|RMB|RON|RSD|RUB|RWF|SAR|SBD|SCR|SDG|SEK|SGD|"
    "SLE|SRD|SSP|SYP|SZL|THB|TJS|TMT|TND|TRY|TTD|TWD|TZS|UAH|UGX|USD|UYU|UZS|VES|VND|VUV|WST|XAF|"
    "XCD|XOF|XPF|YER|ZAR|ZMW"
)
_CURRENCY = rf"(?:[A-Z]{{0,3}}\p{{Sc}}|{_CURRENCY_CODES}|(?:[kK]r|S?Fr|Rs|Rp)\.?|zł|Kč|Ft|円|元)"
_EXPONENTS = {"%": "e-2", "‰": "e-3"}
_DIGITS = r"[.,]?\d(?:[\d.,]|[' _]\d{3}|[' ]\d\d[' ]\d{3})*"
_PARTS = (
    rf"^(?P<prefix>\D*?(?:[rs]\.)?)(?P<digits>{_DIGITS})(?P<exponent>[eE][-+]?\d+)?(?P<suffix>\D*)$"
)
_NUMBER_LIKE = (
    rf"^(?:[-+(=~≈%'\x22 ]|{_CURRENCY})*{_DIGITS}(?:[eE][-+]?\d+)?"
    rf"(?:[-)%‰*\x22 ]|{_CURRENCY})*$|^-?(\d+ )?\d+([/:]\d+)+(\.\d+)?( ?[AaPp][Mm])?$|^\p{{Nd}}+$"
)
_WITH_UNIT = (
    rf"^[-+(]?{_DIGITS}(?P<unit> ?[\pL°'\x22/][\pL°²³/.%\p{{Sc}}]*[23]?(?: [\pL.]+){{0,2}})\)?$"
)
_CODE_SUFFIX = r"^([A-Z]+|[a-f]|st|nd|rd|th)( |$)"  # 4WD, 2b and 4th are labels.
# These count as numbers only if there are many: a few, such as <18 and >65, are labels.
_WITH_LABEL = r"^(?:[<>≤≥]=? ?[\d.,]+|\D+ -?\d[\d.,]*[.,]\d+|\pL{1,3}\.? ?\d[\d.,]*[.,]\d\d)$"
_CHARACTER_MAP = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2212"), "-"),
    **dict.fromkeys(map(ord, "\u00a0\u2007\u2008\u2009\u200a\u202f\u3000"), " "),
    **dict.fromkeys(map(ord, "\u2019\u02bc"), "'"),
    **dict.fromkeys(map(ord, "\u200b\u200e\u200f")),
}
_DISTINCT_THRESHOLD = 20
_SAMPLE_SIZE = 100


def cast_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return integers if all are spelt so, else floats. Raises ArrowInvalid if neither."""
    text[:_SAMPLE_SIZE].cast(pa.float64())  # A cast that fails is slow, so fail on a few cells.
    floats = text.cast(pa.float64())
    with suppress(pa.ArrowInvalid):
        text[:_SAMPLE_SIZE].cast(pa.int64())
        return text.cast(pa.int64())
    return floats


def cast_plain_numbers(text: pa.ChunkedArray, source: RawCells) -> pa.ChunkedArray | None:
    """The fast path of `parse_numbers`. Return None unless no cell needs more than a cast."""
    try:
        numbers = cast_numbers(text)
    except pa.ArrowInvalid:
        return None
    if pa.types.is_integer(numbers.type):
        return numbers
    configured_mark = _get_configured_decimal_mark(source.options)
    is_decimal = pc.invert(match_regex(text[:_SAMPLE_SIZE], r"^[-+]?[1-9]\d{0,2}\.\d{3}$|^[^.]*$"))
    if pc.any(is_decimal).as_py():
        return numbers if configured_mark != "," else None
    if configured_mark:
        return numbers if configured_mark == "." else None
    return numbers if _is_default_decimal_mark(text, ".", source) else None


def normalize_characters(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace typographic minus signs, spaces and apostrophes, and full-width forms, with ASCII."""
    if not has_match(text, f"[{''.join(map(chr, _CHARACTER_MAP))}]"):
        return text
    cells = [cell and cell.translate(_CHARACTER_MAP) for cell in text.to_pylist()]
    return pa.chunked_array([cells], pa.large_string())


def is_numeric(distinct: pa.Array, counts: NDArray[np.intp]) -> bool:
    """Return whether most cells, or many and most of the `distinct` values, resemble numbers."""
    distinct = normalize_characters(distinct)
    numeric = to_mask(match_regex(distinct, _NUMBER_LIKE)) | _has_shared_unit(distinct)
    if 2 * counts[numeric].sum() > counts.sum():
        return True
    if len(distinct) > _DISTINCT_THRESHOLD:
        numeric |= to_mask(match_regex(distinct, _WITH_LABEL))
    return bool(numeric.sum() > max(_DISTINCT_THRESHOLD, len(numeric) / 2))


def _has_shared_unit(distinct: pa.Array) -> NDArray[np.bool_]:
    """Mark numbers whose suffix others share: `5 kg` and `7 kg`, not `1 low` and `2 high`."""
    units = pc.struct_field(pc.extract_regex(distinct, _WITH_UNIT), "unit")
    frequencies = pc.value_counts(units.drop_null())
    suffixes, counts = frequencies.field("values"), frequencies.field("counts").to_numpy()
    is_code = to_mask(match_regex(suffixes, _CODE_SUFFIX))
    is_unit = counts > np.where(is_code, _DISTINCT_THRESHOLD, 1)
    has_fraction = pc.and_(units.is_valid(), match_regex(distinct, r"\d[.,]\d"))
    return to_mask(pc.is_in(units, suffixes.filter(is_unit))) | to_mask(has_fraction)


def parse_numbers(text: pa.ChunkedArray, source: RawCells) -> pa.ChunkedArray:
    """Parse trimmed `text`, all in one format. Raises InvalidCellsError."""
    if (numbers := cast_plain_numbers(text, source)) is not None:
        return numbers
    text = normalize_characters(text)
    reject_cells(match_regex(text, r"(?i)^[-+]?inf(inity)?$"), "infinite value(s)")
    parts = pc.extract_regex(text, _PARTS)
    prefix, digits, exponent, suffix = (pc.struct_field(parts, index) for index in range(4))
    affixes = _join_text(prefix, "0", suffix).combine_chunks().dictionary_encode()
    signs, units = _parse_affixes(affixes.dictionary)
    signs, units = signs.take(affixes.indices), units.take(affixes.indices)
    _reject_non_numbers(pc.and_(text.is_valid(), signs.is_null()))

    if symbols := [unit for unit in units.unique().to_pylist() if unit]:
        is_exempt = pc.equal(units, "")
        if scale := _EXPONENTS.get(symbols[0]):
            is_exempt = pc.and_(is_exempt, match_regex(digits, r"^[0.,]+$"))
            _reject_non_numbers(pc.not_equal(exponent, ""))
            exponent = scale
        reject_cells(
            pc.and_not(pc.not_equal(units, symbols[0]), is_exempt),
            "value(s) with a different currency or unit from the rest; convert them to one",
        )
    return cast_numbers(_join_text(signs, _normalize_digits(digits, source), exponent))


def _join_text(*parts: pa.ChunkedArray | str) -> pa.ChunkedArray:
    text_type = pa.large_string()
    operands = (pa.scalar(part, text_type) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*operands, pa.scalar("", text_type))


def _parse_affixes(templates: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the sign and the unit of each template, such as `($0)`. An invalid one has no sign."""
    compact = pc.replace_substring(templates, " ", "")
    unit = rf"{_CURRENCY}|%|‰"
    units = pc.replace_substring_regex(compact, r"[-+()0]", "")
    sign_patterns = pc.replace_substring_regex(compact, unit, "", max_replacements=1)
    signs = {"0": "", "+0": "", "-0": "-", "0-": "-", "(0)": "-"}
    return pa.array(map(signs.get, sign_patterns.to_pylist()), pa.large_string()), units


def _reject_non_numbers(mask: pa.ChunkedArray) -> None:
    reject_cells(
        mask,
        "value(s) that are not plain numbers; remove any words and units, use the column only in "
        f"C(), or, if they mark missing values, {format_option_hint('missing', 'NAME=MARK')}",
    )


def _get_configured_decimal_mark(options: ReadOptions) -> str | None:
    implied = {".": ",", ",": "."}.get(options.thousands or "")
    return options.decimal or implied


def _match_format(digits: pa.ChunkedArray, decimal: str, thousands: str | None) -> pa.ChunkedArray:
    """Mark the `digits` that fit the marks, in groups of three or in the Indian system."""
    marks = set(",.' " if thousands is None else thousands) - {decimal}
    integers = [r"\d*"]
    for mark in map(re.escape, marks):
        integers += [rf"[1-9]\d{{0,2}}({mark}\d{{3}})+", rf"[1-9]\d?({mark}\d\d)+{mark}\d{{3}}"]
    return match_regex(digits, rf"^({'|'.join(integers)})([{decimal}]\d*)?$")


def _normalize_digits(digits: pa.ChunkedArray, source: RawCells) -> pa.ChunkedArray:
    """Remove thousands marks, and replace a decimal comma with a point."""
    marks = _get_configured_decimal_mark(source.options) or ".,"
    format_masks = {mark: _match_format(digits, mark, source.options.thousands) for mark in marks}
    decimal = max(format_masks, key=lambda mark: pc.sum(format_masks[mark]).as_py() or 0)
    hint = format_option_hint("decimal", "NAME=MARK")
    reject_cells(
        pc.invert(format_masks[decimal]),
        f"value(s) that do not fit the decimal and thousands marks of the column; correct them, "
        f"use the column only in C(), or {hint}",
    )
    if len(format_masks) > 1 and all(pc.all(mask).as_py() for mask in format_masks.values()):
        decimal = "," if has_match(digits, ",") else "."
        if not _is_default_decimal_mark(digits, decimal, source):
            reject_cells(
                pc.match_substring(digits, decimal),
                f"value(s) in which {decimal!r} may mark decimals or thousands; "
                f"{format_option_hint('thousands', 'NAME=MARK')}, or likewise `decimal`",
            )
    ungrouped = pc.replace_substring_regex(digits, rf"[^\d{decimal}]", "")
    return pc.replace_substring(ungrouped, ",", ".")


def _is_default_decimal_mark(digits: pa.ChunkedArray, mark: str, source: RawCells) -> bool:
    """Return whether `mark` is decimal in a column where three digits always follow it.

    It must be the decimal mark of the file's format, with no evidence to the contrary. A writer
    with three fixed decimals never writes `450` beside `2.897`; one that groups thousands does.
    """
    if mark != (source.decimal_mark or ".") or source.has_other_decimal_mark:
        return False
    if source.is_sheet:
        return True
    has_mark = pc.match_substring(digits, mark)
    if not has_match(digits.filter(pc.invert(has_mark)), "[1-9]"):
        return True
    max_count = _DISTINCT_THRESHOLD / 2
    return source.delimiter == "," and len(digits.filter(has_mark).unique()) < max_count
