"""The class and hashed value counts of each row, for a formula such as `topic ~ title + tags`."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mpc.capacity import Capacity
from mpc.errors import InputError
from mpc.models.learners.bags.forms import Counts
from mpc.models.learners.bags.options import MAX_BAGS, BagOptions
from parties.formula import ModelPlan
from parties.formula.parser.syntax import Call, ColumnRef, Constant, Expression, quote_fragment
from parties.formula.plan import Term

if TYPE_CHECKING:
    from parties.tables import Table

_WORD = re.compile(r"\w+")


def get_bag_columns(plan: ModelPlan) -> list[str]:
    for term in plan.terms:
        if len(term.factors) > 1 or not isinstance(term.factors[0].tree, ColumnRef):
            raise InputError(f"a bag must be a plain column, not {quote_fragment(term.name)}")
    if not 0 < len(plan.terms) <= MAX_BAGS:
        raise InputError(f"a bag classifier takes 1 to {MAX_BAGS} bags, not {len(plan.terms):,}")
    return [term.factors[0].columns[0] for term in plan.terms]


def build_class_plan(plan: ModelPlan) -> ModelPlan:
    """Return a plan whose only term is the class, so its levels are pooled and checked as usual.

    The plan omits the bags: a missing bag is empty, and does not remove its row.
    """
    outcome = plan.outcome
    category = Expression(outcome.text, Call("C", (outcome.tree,)), outcome.columns)
    terms = (Term(1, plan.label_party, (category,)),)
    return replace(plan, terms=terms, outcome=Expression("0", Constant(0), ()))


def read_bags(
    table: Table,
    names: Sequence[str],
    rows: NDArray[np.intp] | None,
    options: BagOptions,
    capacity: Capacity,
) -> dict[str, Counts]:
    """Return each bag's count matrix. Every value in a bag counts as one cell of `capacity`."""
    bags, value_count = {}, 0
    for name in names:
        cells, hashed = table.read_text(name, rows), []
        codes = cells.codes.astype(np.intp)
        for cell, frequency in zip(cells.categories, np.bincount(codes[codes >= 0]), strict=True):
            hashed.append(_hash_values(cell, options))
            value_count += int(frequency) * len(hashed[-1])
            capacity.check_value_count(value_count)
        # A missing value has code -1, which selects the empty bag at the end.
        bags[name] = _build_count_matrix([*hashed, []], options.buckets)[codes]
    return bags


def _hash_values(cell: str, options: BagOptions) -> list[int]:
    """Return the bucket of each value in `cell`: its UTF-8 CRC-32 modulo `options.buckets`."""
    values = _split_values(cell, options.separator)
    return [zlib.crc32(value.encode()) % options.buckets for value in values]


def _build_count_matrix(bags: Sequence[list[int]], bucket_count: int) -> Counts:
    indices = np.fromiter(chain.from_iterable(bags), np.intp)
    starts = np.cumsum([0, *map(len, bags)])
    counts: Counts = csr_array((np.ones(len(indices)), indices, starts), (len(bags), bucket_count))
    counts.sum_duplicates()
    return counts


def _split_values(cell: str, separator: str) -> list[str]:
    if not separator:
        return _WORD.findall(cell.casefold())
    return [value for token in cell.split(separator) if (value := token.strip())]
