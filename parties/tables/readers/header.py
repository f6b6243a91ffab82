"""Detection of the header among a file's first rows, and errors about missing ID columns."""

import re
from collections.abc import Sequence

from mpc.errors import InputError
from parties.column_names import match_column_names, suggest_name

MAX_HEADER_ROWS = 50


def normalize_column_name(field: str) -> str:
    return re.sub(r"[^\S\r\n]", " ", field).strip()


def find_header_row(rows: Sequence[Sequence[str]], id_columns: Sequence[str]) -> int | None:
    """Return the index of the first row with all `id_columns`, or None.

    A row with one non-empty cell may be a title, so wider rows take precedence.
    """
    candidates = [index for index, row in enumerate(rows) if _has_id_columns(row, id_columns)]
    wide_candidates = [index for index in candidates if sum(map(bool, rows[index])) > 1]
    header_index = next(iter(wide_candidates or candidates), None)
    if header_index is not None and not id_columns:  # It may be data, and names are disclosed.
        names = list(filter(None, rows[header_index]))
        if 3 * sum(map(_is_number, names)) >= len(names):
            return None
    return header_index


def _is_number(name: str) -> bool:
    return re.fullmatch(r"[-+.,\d]+", name) is not None


def _has_id_columns(row: Sequence[str], id_columns: Sequence[str]) -> bool:
    return set(id_columns) <= set(match_column_names(row, id_columns))


def create_header_error(rows: Sequence[Sequence[str]], id_columns: Sequence[str]) -> InputError:
    """Return the error for a missing header. Its suggestion must not quote a data row."""
    if not id_columns:
        return InputError("the table has no header: its first row must be names, not numbers")
    rows = [match_column_names(row, id_columns) for row in rows]
    row = max(rows, key=lambda r: (len(set(id_columns) & set(r)), sum(map(bool, r))), default=[])
    is_data = any(map(_is_number, row))
    candidates = [name for name in row if not is_data and not re.search(r"\d", name)]
    return create_id_column_error(next(name for name in id_columns if name not in row), candidates)


def create_id_column_error(name: str, names: Sequence[str]) -> InputError:
    return InputError(f"the header has no ID column {name!r}{suggest_name(name, names)}")
