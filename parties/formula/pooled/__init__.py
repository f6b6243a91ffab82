"""One encoding for sites that hold different rows, agreed through the secure sum.

Every site calls `select_rows` and then `encode_rows`, and gets the model columns that its rows
would have in the pooled table. No site reveals its local types, levels, means or ranges.
"""

from parties.formula.pooled.encoding import (
    PooledEncoding,
    RowSelection,
    encode_rows,
    plan_pooled,
    select_rows,
)

__all__ = ["PooledEncoding", "RowSelection", "encode_rows", "plan_pooled", "select_rows"]
