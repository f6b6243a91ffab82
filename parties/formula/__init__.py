"""Encoding of a formula as each party's model columns, without executing any of it as code.

The analyst only plans, so the modules that need pandas and formulaic are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from parties.formula.plan import ModelPlan, plan_model

if TYPE_CHECKING:
    from parties.formula.encode import (
        EncodedTerms,
        encode_response,
        encode_terms,
        find_spanning_term,
    )
    from parties.formula.filters import UsableRows, find_usable_rows
    from parties.formula.saved import (
        compute_saved_offset,
        encode_saved,
        get_saved_categorical,
        get_saved_columns,
    )
else:

    def __getattr__(name):
        for module in ("encode", "filters", "saved") if name in __all__ else ():
            if attribute := getattr(import_module(f"{__name__}.{module}"), name, None):
                return attribute
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "EncodedTerms",
    "ModelPlan",
    "UsableRows",
    "compute_saved_offset",
    "encode_response",
    "encode_saved",
    "encode_terms",
    "find_spanning_term",
    "find_usable_rows",
    "get_saved_categorical",
    "get_saved_columns",
    "plan_model",
]
