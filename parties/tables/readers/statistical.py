"""Reads Stata, SAS and SPSS files, with their value labels and date formats."""

import codecs
import mmap
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc.errors import InputError
from parties.column_names import match_column_names
from parties.read_options import ReadOptions, format_option_hint
from parties.tables.cells import RawCells, create_read_error
from parties.tables.id_normalization import should_pad_ids
from parties.tables.readers.header import normalize_column_name

READER_NAMES = {
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
}
_ICONV_NAMES = {"utf-8-sig": "utf-8", "mac-roman": "macintosh"}
_XPORT_RECORD_BYTES = 80
_DAY_MICROSECONDS = 86_400 * 10**6
_MAX_DAYS = 10**8  # From the epoch. More would overflow a timestamp in microseconds.
# By reader: the epoch, and the microseconds in one unit of each family of display formats.
# pyreadstat's own conversion knows only a list of exact formats, and leaves the rest as numbers.
_SAS_FORMATS = {
    r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|[BE]8601D[NTXZ]|IS8601D[NTZ]|NLDATM[A-Z]*|EURDFDT": 10**6,
    r"DATE|DAY|DOWNAME|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|JUL(IAN|DAY)|MONYY|YYMON"
    r"|MON(TH|NAME)|QTRR?|YEAR|WEEK(DATE|DATX|DAY|[UVW])|WORDDAT[EX]|([BE]|IS)8601DA"
    r"|NLDATE[A-Z]*|EURDF[A-Z]+": _DAY_MICROSECONDS,
}
_TIME_FORMATS = {
    "read_dta": ("1960-01-01", {r"%-?t[cC].*": 1000, r"%-?t?d.*": _DAY_MICROSECONDS}),
    "read_sas7bdat": ("1960-01-01", _SAS_FORMATS),
    "read_xport": ("1960-01-01", _SAS_FORMATS),
    "read_sav": ("1582-10-14", {r"[AEJS]?DATE|DATETIME|YMDHMS|MOYR|QYR|WKYR": 10**6}),
}
_STATA_PERIOD_MONTHS = {"m": 1, "q": 3, "h": 6}
_ZERO_PADDED_FORMAT = re.compile(r"(?:%0|Z|N)(\d+)(?:\.0?[fg]?)?")


def read_statistical_file(
    path: Path, id_columns: Sequence[str], options: ReadOptions
) -> Iterator[RawCells]:
    """Yield the whole file. Every kind of missing value, such as `.a`, is null."""
    import pyreadstat

    reader_name = READER_NAMES[path.suffix.lower()]
    description = f"the file {path.name!r}"
    codec_name = codecs.lookup(options.encoding).name.replace("_", "-") if options.encoding else ""
    try:
        with path.open("rb") as file:
            frame, metadata = getattr(pyreadstat, reader_name)(
                file,
                encoding=_ICONV_NAMES.get(codec_name, codec_name) or None,
                disable_datetime_conversion=True,
            )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, IndexError) as error:
        if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
            hint = format_option_hint("encoding", "NAME=cp1252")
            message = f"{description} has text that its encoding cannot decode; {hint}"
            raise InputError(message, str(error)) from None
        raise create_read_error(description, error) from None
    if reader_name == "read_xport":
        data_bytes = len(frame) * sum(metadata.variable_storage_width.values())
        if not _is_complete_xport(path, data_bytes):
            cause = EOFError("it is truncated, or has several members")
            raise create_read_error(description, cause)
    source_names = list(frame.columns)
    if not all(isinstance(name, str) for name in source_names):
        raise create_read_error(description, ValueError("a variable has no name"))
    normalized = list(map(normalize_column_name, source_names))
    names = match_column_names(normalized, [*id_columns, *options.types])
    columns = []
    for source_name, name in zip(source_names, names, strict=True):
        storage_type = metadata.readstat_variable_types[source_name]
        column = pa.array(frame.pop(source_name), _get_arrow_type(storage_type), from_pandas=True)
        display_format = metadata.original_variable_types.get(source_name) or ""
        labels = metadata.variable_value_labels.get(source_name)
        if storage_type != "string" and options.types.get(name) != "number":
            column = _convert_times(column, display_format, reader_name, name)
            if labels and not pa.types.is_timestamp(column.type):
                column = _apply_labels(column, labels, name in id_columns)
            if name in id_columns:
                column = _pad_ids(column, display_format, name, options)
        columns.append(column)
    yield RawCells(pa.table(columns, names=names), None)


def _is_complete_xport(path: Path, data_bytes: int) -> bool:
    """Return whether only padding follows the rows. The format stores no row count."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        data_end = content.find(b"HEADER RECORD*******OBS") + _XPORT_RECORD_BYTES + data_bytes
        return (
            len(content) % _XPORT_RECORD_BYTES == 0
            and not content[data_end:].strip(b" \0")
            and content.find(b"HEADER RECORD*******MEMB", data_end - data_bytes) < 0
        )


def _get_arrow_type(storage_type: str) -> pa.DataType:
    types = {"string": pa.large_string(), "float": pa.float32(), "double": pa.float64()}
    return types.get(storage_type, pa.int64())


def _convert_times(column: pa.Array, display_format: str, reader_name: str, name: str) -> pa.Array:
    """Return timestamps if the format shows dates. A period, such as `%tm`, is its first day."""
    epoch, units = _TIME_FORMATS[reader_name]
    format_name = display_format
    if reader_name != "read_dta":
        format_name = re.sub(r"\d*\.?\d*$", "", display_format.upper())
    period = re.match(r"%-?t([wmqh])", format_name)
    unit = next((unit for regex, unit in units.items() if re.fullmatch(regex, format_name)), None)
    if not (period or unit):
        return column
    counts = column.cast(pa.float64()).fill_null(0).to_numpy(zero_copy_only=False)
    if np.any(np.abs(counts) * (unit or 184 * _DAY_MICROSECONDS) > _MAX_DAYS * _DAY_MICROSECONDS):
        raise InputError(f"column {name!r} has the date format {display_format}, but no dates")
    integers = np.floor(counts).astype(np.int64)
    if unit:
        offsets = integers * unit + np.rint((counts - integers) * unit).astype(np.int64)
        times = np.datetime64(epoch, "us") + offsets.astype("m8[us]")
    elif period and period[1] in _STATA_PERIOD_MONTHS:
        months = integers * _STATA_PERIOD_MONTHS[period[1]]
        times = np.datetime64(epoch, "M") + months.astype("m8[M]")
    else:  # Stata gives every year 52 weeks.
        years, weeks = np.divmod(integers, 52)
        times = np.datetime64(epoch, "Y") + years.astype("m8[Y]") + (7 * weeks).astype("m8[D]")
    return pa.array(times.astype("M8[us]"), mask=column.is_null().to_numpy(zero_copy_only=False))


def _apply_labels(column: pa.Array, labels: dict[float, str], is_id: bool) -> pa.Array:
    """Return categories in code order, unless labels only annotate a few of the numbers."""
    codes = column.drop_null().unique().sort()
    values = codes.to_pylist()
    labelled_count = sum(value in labels for value in values)
    if labelled_count < len(values) if is_id else 2 * labelled_count <= len(values):
        return column
    numbers = [repr(value).removesuffix(".0") for value in values]
    levels = [labels.get(v, "").strip() or n for v, n in zip(values, numbers, strict=True)]
    counts = Counter(levels)
    levels = [
        f"{level} ({number})" if counts[level] > 1 else level
        for level, number in zip(levels, numbers, strict=True)
    ]
    return pa.DictionaryArray.from_arrays(pc.index_in(column, codes), levels, ordered=True)


def _pad_ids(ids: pa.Array, display_format: str, name: str, options: ReadOptions) -> pa.Array:
    """Apply a format such as SAS's `Z5.` or Stata's `%05.0f`."""
    padded_format = _ZERO_PADDED_FORMAT.fullmatch(display_format)
    if not padded_format or pa.types.is_dictionary(ids.type):
        return ids
    digits = ids.cast(pa.int64()).cast(pa.large_string())
    padded = pc.utf8_lpad(digits, int(padded_format[1]), "0")
    return padded if not padded.equals(digits) and should_pad_ids(name, options) else ids
