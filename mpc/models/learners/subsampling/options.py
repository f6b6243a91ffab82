"""The public options of a subsampled fit. Field names are SDK, CLI and proto keys."""

from dataclasses import dataclass
from typing import Annotated

from mpc.models.spec.settings import MAX_ROWS
from mpc.validation import in_range, one_of, validate_fields

SAMPLINGS = ("mvc", "mmse", "uniform", "all")
MAX_COLUMNS = 500


@dataclass(frozen=True)
class SubsampleOptions:
    sampling: Annotated[str, one_of(SAMPLINGS)] = "mvc"
    size: Annotated[int, in_range(10, MAX_ROWS)] = 1000  # Rows drawn after the pilot.
    pilot: Annotated[int, in_range(10, MAX_ROWS)] = 200
    variance: Annotated[float, in_range(0.01, 1)] = 0.8  # Explained variance to reach.

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def opens_gradients(self) -> bool:
        return False
