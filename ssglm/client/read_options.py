"""Per-party `ReadOptions` from the arguments of `Federation.local` and from command options."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from mpc.errors import InputError
from parties.read_options import ReadOptions

type PerParty[T] = T | Mapping[str, T] | None


class ReadFlag(NamedTuple):
    name: str
    metavar: str
    help: str


READ_FLAGS = {
    "encoding": ReadFlag("--encoding", "NAME=CODEC", "such as cp1252 or utf-16 (default: utf-8)"),
    "decimal": ReadFlag("--decimal", "NAME=MARK", "the decimal mark: . or ,"),
    "thousands": ReadFlag("--thousands", "NAME=MARK", "the thousands mark; empty for none"),
    "date_format": ReadFlag("--date-format", "NAME=FORMAT", "such as %%d/%%m/%%Y"),
    "missing": ReadFlag("--missing", "NAME=MARK", "a missing-value mark; repeat it for several"),
    "types": ReadFlag("--type", "NAME:COLUMN=TYPE", "number, text, date or boolean"),
}


def build_read_options(parties: Collection[str], **settings: Any) -> dict[str, ReadOptions]:
    """Each of `settings` is None, one value for every party, or a mapping from party to value."""
    fields: dict[str, dict[str, Any]] = {party: {} for party in parties}
    for key, setting in settings.items():
        if setting is None:
            continue
        values = setting if isinstance(setting, Mapping) else dict.fromkeys(parties, setting)
        for party, value in values.items():
            if party not in fields:
                raise InputError(f"{key} names {party!r}, but the parties are {', '.join(parties)}")
            if key == "missing":  # A mark may be a number, such as -99.
                value = tuple(map(str, value if isinstance(value, list | tuple | set) else [value]))
            fields[party][key] = value
    options = {}
    for party, party_fields in fields.items():
        try:
            options[party] = ReadOptions(**party_fields)
        except InputError as error:
            raise InputError(f"{party}: {error}") from None
    return options


def parse_read_flags(parties: Collection[str], key: str, entries: Iterable[str]) -> dict[str, Any]:
    """Convert the occurrences of one command option to the argument `key` of `Federation.local`.

    An entry is `NAME=VALUE`, or `VALUE` for every party; for `types`, `NAME:COLUMN=TYPE`.
    """
    values: dict[str, Any] = {}
    for entry in entries:
        if key == "types":
            target, _, column_type = entry.rpartition("=")
            party, _, column = target.partition(":")
            if not (party and column):
                raise InputError(f"--type takes NAME:COLUMN=TYPE, not {entry!r}")
            values.setdefault(party, {})[column] = column_type.lower()
            continue
        name, separator, value = entry.partition("=")
        for party in [name] if separator else parties:
            if key == "missing":
                values.setdefault(party, []).append(value if separator else entry)
            elif separator or party not in values:
                values[party] = value if separator else entry
    return values
