"""The public options of a feature selection. Field names are SDK, CLI, proto and saved keys."""

from dataclasses import dataclass
from typing import Annotated

from mpc.validation import in_range, one_of, validate_fields

SEARCHES = ("iwof", "firefly", "random", "filter", "all")
NETWORKS = ("sacnn", "dense")
CLASSIFIERS = ("logistic", *NETWORKS, "none")
MAX_COLUMNS = 500


@dataclass(frozen=True)
class SelectionOptions:
    search: Annotated[str, one_of(SEARCHES)] = "iwof"
    evaluations: Annotated[int, in_range(1, 100_000)] = 10_000  # Feature masks per site.
    fireflies: Annotated[int, in_range(2, 500)] = 100
    threshold: Annotated[float, in_range(0.01, 1)] = 0.5  # Fraction of site votes needed.
    classifier: Annotated[str, one_of(CLASSIFIERS)] = "logistic"
    l2: Annotated[float, in_range(1e-6, 1_000_000)] = 1.0
    steps: Annotated[int, in_range(1, 10_000)] = 200  # Network training steps.
    seed: Annotated[int, in_range(0, 2**63 - 1)] = 0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def opens_gradients(self) -> bool:
        return self.classifier in NETWORKS
