"""The assignment of roles in a job."""

from dataclasses import dataclass

from mpc.errors import InputError


@dataclass(frozen=True)
class Roles:
    """`parties` lists the data parties: the label party, any contributors, the second holder.

    Their blocks of the design matrix have the same order, so the columns that each holder has a
    share of are contiguous. If `dealer` is None, the holders generate the correlations. Sites,
    which hold different rows, are listed in `parties` in the same way.
    """

    parties: tuple[str, ...]
    dealer: str | None

    def __post_init__(self) -> None:
        if len(set(self.all_roles)) < len(self.all_roles):
            raise InputError("every party, and the dealer, needs a name of its own")

    @property
    def label(self) -> str:
        return self.parties[0]

    @property
    def holders(self) -> tuple[str, str]:
        return self.parties[0], self.parties[-1]

    @property
    def contributors(self) -> tuple[str, ...]:
        return self.parties[1:-1]

    @property
    def computing_roles(self) -> tuple[str, ...]:
        """The roles that run the solver's loop."""
        return *self.holders, *self._dealers

    @property
    def all_roles(self) -> tuple[str, ...]:
        return *self.parties, *self._dealers

    @property
    def _dealers(self) -> tuple[str, ...]:
        return () if self.dealer is None else (self.dealer,)

    def get_holder_index(self, name: str) -> int | None:
        return self.holders.index(name) if name in self.holders else None
