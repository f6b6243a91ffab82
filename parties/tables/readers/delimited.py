"""Reads delimited text: detects the header and delimiter, and raises if a row would be lost."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mpc.errors import InputError
from parties.read_options import DEFAULT_OPTIONS, ReadOptions
from parties.tables.cells import ENCODING_HINT, QUOTED_NA, RawCells, has_match, match_regex
from parties.tables.readers.header import (
    MAX_HEADER_ROWS,
    create_header_error,
    find_header_row,
    normalize_column_name,
)

_DELIMITERS = ",;\t|"
_HEADER_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22
_SAMPLE_ROWS = 1000


def read_delimited(
    path: Path, id_columns: Sequence[str], options: ReadOptions = DEFAULT_OPTIONS
) -> Iterator[RawCells]:
    quoting = _scan_quoting(path, options.encoding)
    with _open_text(path, options.encoding) as stream:
        head = stream.read(_HEADER_BYTES)
    names, delimiter, start = _find_header(head, id_columns)
    # Arrow reads ahead in a thread, so it must be the one to close the stream.
    body = _open_text(path, options.encoding)
    body.read(start)
    if delimiter.encode() in quoting.padded_delimiters:
        with body:
            body = _remove_quote_padding(body.read(), delimiter)
    tables = _parse_blocks(body, len(names), delimiter, quoting)
    first = next(tables)
    sample = first.slice(0, _SAMPLE_ROWS).columns
    mark, other_mark = ",." if delimiter == ";" else ".,"
    decimal = rf"^ *[-+]?(0[{other_mark}]\d+|[\d{mark}]*\d[{other_mark}](\d\d?|\d{{4,}}))\D*$"
    quotes_all_fields = quoting.has_quoted_na and _quotes_all_fields(head[start:], delimiter)
    # A writer that quotes NA among numbers quotes its missing values.
    is_na_missing = quotes_all_fields and any(map(_has_na_among_numbers, first.columns))
    quoted_na = b"NA" if is_na_missing else QUOTED_NA
    template = RawCells(
        first,
        mark,
        options=options,
        delimiter=delimiter,
        has_other_decimal_mark=any(has_match(column, decimal) for column in sample),
        quotes_all_fields=quotes_all_fields,
    )
    for table in chain([first], tables):
        if quoting.has_quotes:
            _reject_unclosed_quotes(table, names, delimiter)
        columns = table.columns
        if quoting.has_quoted_na:
            columns = [_restore_na(cells, quoted_na) for cells in columns]
        yield replace(template, table=pa.table(columns, names=names))


@dataclass
class _Quoting:
    has_quotes: bool = False
    has_quoted_na: bool = False
    padded_delimiters: set[bytes] = field(default_factory=set)  # Followed by spaces and a quote.


def _open_text(path: Path, encoding: str | None) -> pa.NativeFile:
    """Return a stream of the file's text, decompressed and in UTF-8."""
    return pa.transcoding_input_stream(pa.input_stream(path), encoding or "utf-8", "utf-8")


def _scan_quoting(path: Path, encoding: str | None) -> _Quoting:
    """Detect how the file uses quotes. Raise before parsing if `encoding` is wrong."""
    decoder, quoting = codecs.getincrementaldecoder("utf-8")(), _Quoting()
    has_nul, overlap = False, b""
    try:
        with _open_text(path, encoding) as stream:
            while block := stream.read(_HEADER_BYTES):
                decoder.decode(block)
                has_nul = has_nul or b"\0" in block
                if b'"' in block:
                    quoting.has_quotes, text = True, pa.array([overlap + block])
                    quoting.has_quoted_na |= has_match(text, '"NA"')
                    if has_match(text, ' "'):
                        padded = re.findall(rb'([,;\t|]) +"', overlap + block)
                        quoting.padded_delimiters.update(padded)
                overlap = block[-100:]
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        message = f"the file {path.name!r} is not {encoding or 'UTF-8'} text; {ENCODING_HINT}"
        raise InputError(message, str(error)) from None
    if has_nul:  # Arrow can miss the line break after one, and so skip a row.
        raise InputError(f"the file holds NUL bytes; if it is text, {ENCODING_HINT}")
    return quoting


def _remove_quote_padding(text: bytes, delimiter: str) -> pa.NativeFile:
    """Remove spaces around quoted fields: Arrow treats a quote after a space as cell content."""
    quoted_field = rf'(?<![^\r\n{delimiter}]) *+("(?:[^"]++|"")*+") *'.encode()
    sink = pa.BufferOutputStream()
    sink.write(re.sub(quoted_field, rb"\1", text))
    return pa.BufferReader(sink.getvalue())


def _quotes_all_fields(head: bytes, delimiter: str) -> bool:
    return not re.sub(rb'"[^"]*("|$)', b"", head).strip(f" \r\n{delimiter}".encode())


def _has_na_among_numbers(cells: pa.ChunkedArray) -> bool:
    is_numeric = pc.all(match_regex(cells, r"^(NA|[-+.,\deE]*)$")).as_py()
    return is_numeric and has_match(cells, "^NA$") and has_match(cells, r"\d")


def _restore_na(cells: pa.ChunkedArray, quoted_na: bytes) -> pa.ChunkedArray:
    """Restore NA cells, which the parser left null if unquoted. Quoted ones become `quoted_na`."""
    cells = pc.if_else(pc.equal(cells, b"NA"), quoted_na, cells).fill_null(b"NA")
    return pc.if_else(pc.equal(cells, b""), None, cells)


def _parse_blocks(
    stream: pa.NativeFile, column_count: int, delimiter: str, quoting: _Quoting
) -> Iterator[pa.Table]:
    """Yield the rows after the header, in at least one block."""
    ragged_rows: list[str] = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(f' \t"\x1a{delimiter}'):
            ragged_rows.append(row.text[:200])
            return "error"
        return "skip"

    column_names = [str(index) for index in range(column_count)]
    try:
        reader = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=column_names, skip_rows_after_names=1, block_size=_BLOCK_BYTES
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=quoting.has_quotes,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(column_names, pa.binary()),
                null_values=["NA" if quoting.has_quoted_na else ""],
                quoted_strings_can_be_null=not quoting.has_quoted_na,
                strings_can_be_null=True,
            ),
        )
        yield pa.Table.from_batches(islice(reader, 1), reader.schema)
        yield from (pa.Table.from_batches([batch]) for batch in reader)
    except pa.ArrowInvalid as error:
        if not ragged_rows and "straddl" in str(error):
            raise InputError(
                f"a row is longer than the limit of {_BLOCK_BYTES >> 20} MB; "
                "look for a very large cell or an unclosed quote"
            ) from None
        if not ragged_rows:
            raise
        raise InputError(
            f"a row does not have the header's {column_count} fields; "
            "look for a footer, an unquoted delimiter or an unclosed quote",
            f"the row starts {ragged_rows[0]!r}",
        ) from None


def _find_header(head: bytes, id_columns: Sequence[str]) -> tuple[list[str], str, int]:
    """Return the names, delimiter and byte offset of the first line that has `id_columns`."""
    lines = head.splitlines(keepends=True)[:MAX_HEADER_ROWS]
    if not any(line.strip() for line in lines):
        raise InputError("the file is empty")
    text = [line.decode("utf-8-sig", errors="replace") for line in lines]
    candidates = []
    for index in range(len(lines)):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                fields = next(csv.reader(text[index:], delimiter=delimiter, skipinitialspace=True))
                names = list(map(normalize_column_name, fields))
                candidates.append((names, delimiter, sum(map(len, lines[:index]))))
    rows = [names for names, _, _ in candidates]
    if (header_index := find_header_row(rows, id_columns)) is None:
        raise create_header_error(rows, id_columns)
    names, delimiter, offset = candidates[header_index]
    if any(delimiter in line for name in names for line in name.splitlines()[1:]):
        raise InputError("a quote in the header is not closed, and would hide the rows after it")
    if len(lines) == 1:
        raise InputError("the table has no rows")
    return names, delimiter, offset


def _reject_unclosed_quotes(cells: pa.Table, names: Sequence[str], delimiter: str) -> None:
    """Raise if an unclosed quote has merged later rows into one cell, which is still valid CSV."""
    for index, column in enumerate(cells.columns):
        for chunk in column.chunks:
            text = chunk.buffers()[2].to_pybytes()
            if b"\n" not in text and b"\r" not in text:
                continue
            for cell in chunk.filter(match_regex(chunk, r"[\r\n]")).to_pylist():
                counts = [line.count(delimiter.encode()) for line in cell.splitlines() if line]
                trailing_count = len(names) - 1 - index
                if len(counts) > 1 and counts[0] >= trailing_count and max(counts[1:]) >= index:
                    raise InputError(
                        f"a quote in column {names[index]!r} is not closed on its line, "
                        "and would hide the rows after it",
                        f"the cell starts {cell[:200]!r}",
                    )
