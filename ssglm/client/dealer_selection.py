"""The analyst's choice of dealer. Each member validates it independently."""

from collections.abc import Sequence

from mpc.errors import InputError

TRIPLE_SOURCES = ("dealer", "peer", "two-party")


def check_triples(triples: str | None) -> None:
    if triples is not None and triples not in TRIPLE_SOURCES:
        raise InputError(f"triples must be one of {', '.join(TRIPLE_SOURCES)}, not {triples!r}")


def choose_dealer(triples: str | None, parties: Sequence[str], dealers: Sequence[str]) -> str:
    """Return the dealer's name, or "" for two-party triples. `parties` are in role order."""
    triples = triples or ("dealer" if dealers else "peer" if len(parties) > 2 else "two-party")
    if triples == "dealer":
        if not dealers:
            raise InputError("the federation has no dealer: choose peer or two-party triples")
        return dealers[0]
    if triples == "peer":
        if len(parties) < 3:
            raise InputError("peer triples need three parties or more: a holder cannot be dealer")
        return parties[1]
    return ""
