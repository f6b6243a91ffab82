"""Formula encoding for column-split and row-split tables."""

import json

import numpy as np
import pandas as pd

from parties.formula import (
    encode_terms,
    find_spanning_term,
    plan_model,
)
from parties.formula.pooled import encode_rows, plan_pooled, select_rows
from support.sites import run_at_sites


def encode_column_split(formula, data, tables):
    """Return every party's model columns by name, in term order."""
    plan = plan_model(formula, None, None, tables)
    frames = {party: data[list(plan.get_columns(party))] for party in plan.parties}
    spanning_indices = {
        party: find_spanning_term(plan, party, frames[party]) for party in plan.parties
    }
    first = min(
        (position for position in spanning_indices.values() if position is not None), default=None
    )
    columns = [(0, "Intercept", np.ones(len(data)))] if plan.intercept else []
    for party, frame in frames.items():
        block = encode_terms(
            plan, party, frame, spanned=plan.intercept or spanning_indices[party] != first
        )
        assert block.matrix.shape == (len(block.names), len(data))
        assert block.matrix.flags.c_contiguous
        assert list(block.term_indices) == sorted(block.term_indices)
        columns += zip(block.term_indices, block.names, block.matrix, strict=True)
    return {name: values for _, name, values in sorted(columns, key=lambda column: column[0])}


def encode_term(term, **columns):
    """Return the model columns of a single party's `term`, as lists."""
    data = pd.DataFrame(columns).assign(y=1)
    encoded = encode_column_split(f"y ~ {term}", data, {"a": list(data)})
    return {name: values.tolist() for name, values in encoded.items() if name != "Intercept"}


def encode_at_sites(formula, frames, where=(), weights=None, cluster=None):
    plan = plan_pooled(formula, None, weights, list(frames[0]), where)
    return run_at_sites(
        lambda sums, frame: encode_rows(sums, plan, select_rows(sums, plan, frame)), frames, cluster
    )


def stack_site_matrices(sites):
    return np.hstack([site.encoded.matrix for site in sites]).T


def encode_with_state(terms, data, offset=None):
    """Return one party's model matrix, and its encoding state after a JSON round trip."""
    plan = plan_model(f"y ~ {terms}", offset, None, {"p": list(data)})
    encoded = encode_terms(plan, "p", data, spanned=plan.intercept)
    return encoded.matrix, json.loads(json.dumps(encoded.state, sort_keys=True, allow_nan=False))
