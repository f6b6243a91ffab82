"""The public options of a bag classifier. Field names are SDK, CLI, proto and saved keys."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from mpc.models.spec.settings import MAX_ROWS
from mpc.validation import in_range, one_of, validate_fields

AGGREGATES = ("ccvd-nb", "ccvd-lr", "dccvd-nb", "dccvd-lr")
FORMS = ("bernoulli", "multinomial", "dirichlet", "polya")
DISCRIMINATIVE = "discriminative-"
MODELS = ("mode", *AGGREGATES, *FORMS, *(DISCRIMINATIVE + form for form in FORMS))
DISTANCES = ("cosine", "euclidean")
MAX_BAGS = 16
MAX_CLASSES = 50
MAX_BUCKETS = 1 << 20
MAX_PARAMETERS = 2_000_000  # Used buckets times classes.
MAX_DISTANCES = 200
MAX_SEPARATOR = 16  # Characters.
_SEPARATOR = Meta(
    pattern=r"^[\x00-\x7f]*\Z",
    max_length=MAX_SEPARATOR,
    description=f"ASCII text of at most {MAX_SEPARATOR} characters",
)


@dataclass(frozen=True)
class BagOptions:
    model: Annotated[str, one_of(MODELS)] = "multinomial"
    separator: Annotated[str, _SEPARATOR] = ""  # If empty, a cell is split into words.
    buckets: Annotated[int, in_range(2, MAX_BUCKETS)] = 1 << 18  # Per bag.
    min_rows: Annotated[int, in_range(1, MAX_ROWS)] = 1  # Rarer buckets are dropped.
    smoothing: Annotated[float, in_range(1e-6, 1_000_000)] = 1.0
    l2: Annotated[float, in_range(1e-6, 1_000_000)] = 1.0
    distance: Annotated[str, one_of(DISTANCES)] = "cosine"
    steps: Annotated[int, in_range(1, 10_000)] = 300

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def form(self) -> str:
        return self.model.removeprefix(DISCRIMINATIVE)

    @property
    def is_discriminative(self) -> bool:
        return self.model.startswith(DISCRIMINATIVE)

    @property
    def fits_regressions(self) -> bool:
        """Whether the model fits logistic regressions on shares."""
        return self.model.endswith("-lr")

    @property
    def opens_gradients(self) -> bool:
        return self.is_discriminative or self.model == "polya"
