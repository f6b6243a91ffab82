"""The error that a parser raises about some of a column's cells."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


class InvalidCellsError(Exception):
    """`mask` selects the cells. `description` completes "column 'x' has 3 ", and quotes none."""

    def __init__(self, mask: pa.Array, description: str) -> None:
        super().__init__(description)
        self.mask = mask


def reject_cells(mask: pa.Array | NDArray[np.bool_], description: str) -> None:
    """Raise InvalidCellsError if `mask` is true anywhere."""
    mask = pa.array(mask) if isinstance(mask, np.ndarray) else mask
    if pc.any(mask).as_py():
        raise InvalidCellsError(mask, description)
