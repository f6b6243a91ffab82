"""Case-insensitive and approximate matching of column names."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence


def match_column_names(names: Sequence[str], expected_names: Iterable[str]) -> list[str]:
    """Return `names`, respelt as in `expected_names` where the match by case is unambiguous."""
    expected_names = set(expected_names)
    missing_names = expected_names.difference(names)
    counts = Counter(name.casefold() for name in (*names, *expected_names))
    spellings = {name.casefold(): name for name in missing_names if counts[name.casefold()] == 2}
    return [
        name if name in expected_names else spellings.get(name.casefold(), name) for name in names
    ]


def suggest_name(name: str, names: Iterable[str]) -> str:
    """Return an error message's suffix with the closest match of `name`, or "" if none is close."""
    folded = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f"; did you mean {folded[nearest[0]]!r}?" if nearest else ""


def get_wall_clock_name(column: str) -> str:
    """Return the name of the extra column that holds the local times of the zoned `column`."""
    return f"{column}\0wall clock"
