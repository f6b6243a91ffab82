"""The results of the learners' jobs."""

from __future__ import annotations  # `inspect.signature` must not need pandas.

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ssglm.report.summary import (
    Cells,
    format_disclosures,
    format_facts,
    format_number,
    format_table,
)
from ssglm.results.fit import Seconds

if TYPE_CHECKING:
    import pandas as pd

_Values = dict[str, float | None]


@dataclass(frozen=True, repr=False)
class LearnerResult:
    formula: str
    where: list[str]
    options: dict[str, Any]
    sites: list[str]
    rows: int
    rows_left_out: int
    converged: bool
    message: str
    iterations: int
    disclosures: dict[str, list[str]]
    bytes_sent: int
    seconds: Seconds
    job: str

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.formula!r}: {self.rows:,} rows, {self.message}>"

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return asdict(self)

    def summary(self) -> str:
        cost = f"{self.seconds.fit:.2f} s; {self.bytes_sent / 1e6:,.1f} MB sent"
        facts = {
            "Formula": self.formula,
            "Sites": ", ".join(self.sites),
            "Where": "; ".join(self.where),
            "Left out": f"{self.rows_left_out:,}" if self.rows_left_out else "",
            "Rows": f"{self.rows:,}",
            **self._describe_model(),
            "Fit": f"{self.message}; {cost}",
        }
        lines = format_facts({name: text for name, text in facts.items() if text})
        table = format_table(self._tabulate_results())
        return "\n".join([*lines, "", *table, "", *format_disclosures(self.disclosures)])

    def _describe_model(self) -> dict[str, str]:
        raise NotImplementedError

    def _tabulate_results(self) -> Cells:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Subsample(LearnerResult):
    """`coefficients` are on the components; `column_coefficients` is that model in the columns'
    own units. The sandwich errors measure the distance from the fit to all rows.

    Coefficients and errors are None if `withheld` by a policy, and `kmo` if columns are aliased.
    `loadings` is None unless every site's policy releases the covariance to this analyst.
    """

    coefficients: _Values
    std_errors: _Values
    column_coefficients: _Values
    withheld: bool
    eigenvalues: list[float]  # All eigenvalues of the correlation matrix.
    loadings: dict[str, dict[str, float]] | None  # By retained component, then by column.
    kmo: float | None
    bartlett: _Values  # statistic, df and p_value.

    @property
    def components(self) -> int:
        """The number of retained components."""
        return len(self.coefficients) - 1

    @property
    def explained(self) -> float:
        """The fraction of the variance that the retained components explain."""
        return sum(self.eigenvalues[: self.components]) / sum(self.eigenvalues)

    def table(self) -> pd.DataFrame:
        """Return the estimate and std_error of the intercept and of each component."""
        import pandas as pd

        estimates = {"estimate": self.coefficients, "std_error": self.std_errors}
        return pd.DataFrame(estimates, dtype=float)

    def _describe_model(self) -> dict[str, str]:
        options, (statistic, df, p) = self.options, self.bartlett.values()
        sampled = f", {options['size']:,} rows after a pilot of {options['pilot']:,}"
        return {
            "KMO": format_number(self.kmo, ".3f"),
            "Bartlett": f"{format_number(statistic, ',.1f')} on {format_number(df, ',.0f')}"
            f" degrees of freedom, p = {format_number(p, '.3g')}",
            "Components": f"{self.components}, with {self.explained:.1%} of the variance",
            "Loadings": "withheld by an owner's policy" * (self.loadings is None),
            "Sampling": options["sampling"] + sampled * (options["sampling"] != "all"),
            "Withheld": "the coefficients, by an owner's policy" * self.withheld,
        }

    def _tabulate_results(self) -> Cells:
        lines = zip(self.coefficients.items(), [None, *self.eigenvalues], strict=False)
        cells = [["", "Estimate", "Std. Error", "Eigenvalue"]]
        for (name, estimate), eigenvalue in lines:
            numbers = map(format_number, (estimate, self.std_errors[name]))
            cells.append([name, *numbers, format_number(eigenvalue) if eigenvalue else ""])
        return cells


@dataclass(frozen=True, repr=False)
class BagClassifier(LearnerResult):
    """The description of a bag classifier. Its weights stay with the sites."""

    classes: list[str]
    buckets: dict[str, int]  # The number of buckets in use, by bag.

    def _describe_model(self) -> dict[str, str]:
        return {"Model": self.options["model"], "Classes": ", ".join(self.classes)}

    def _tabulate_results(self) -> Cells:
        return [["Bag", "Buckets in use"], *([bag, f"{n:,}"] for bag, n in self.buckets.items())]


@dataclass(frozen=True, repr=False)
class Selection(LearnerResult):
    """The selected columns. The classifier's weights stay with the sites."""

    votes: dict[str, float]  # The fraction of the sites that chose each column.
    selected: list[str]

    def _describe_model(self) -> dict[str, str]:
        options = self.options
        budget = f", at most {options['evaluations']:,} masks at each site"
        return {
            "Search": options["search"] + budget * (options["search"] != "all"),
            "Selected": f"{len(self.selected):,} of {len(self.votes):,} columns",
            "Classifier": options["classifier"],
        }

    def _tabulate_results(self) -> Cells:
        return [["Column", "Votes"], *([name, f"{self.votes[name]:.0%}"] for name in self.selected)]
