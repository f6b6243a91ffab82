"""Hypothesis strategies for corrupt input. FUZZ=100 runs 100 times the examples, unseeded."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("FUZZ", "1"))
SCALARS = st.one_of(
    st.sampled_from([None, True, "", "*", "a", "\0", "x" * 5000, -1, 0, 2, 2**63, 10**400, 1e308]),
    st.floats(),
    st.text(max_size=6),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
_CALLS = "log exp sqrt abs I C Q scale center poly bs cr cc where clip Treatment np.log".split()  # noqa: SIM905
_OPERATORS = "+ - * : / ** ^ > == & | % // , in and ~ =".split()  # noqa: SIM905
_ATOMS = ["x0", "x1", "x2", "kind", "y", "id", ".", "0", "1", "2", "-1", "1e308", "9" * 30, "'p'"]
_OPTIONS = ["", "", ", 2", ", df=4", ", df=99", ", degree=10**9", ", knots=[5]", ", levels=[1]"]
_TERMS = st.recursive(
    st.sampled_from(_ATOMS[:4] * 4 + _ATOMS),
    lambda inner: st.one_of(
        st.builds(
            "{} {} {}".format, inner, st.sampled_from(_OPERATORS[:4] * 3 + _OPERATORS), inner
        ),
        st.builds("{}({}{})".format, st.sampled_from(_CALLS), inner, st.sampled_from(_OPTIONS)),
        st.builds("({})".format, inner),
    ),
    max_leaves=6,
)
EXPRESSIONS = st.one_of(
    _TERMS,
    _TERMS,
    st.builds("{}{}{}".format, _TERMS, st.text("`'\"({[]})\\\0\n#é", max_size=3), _TERMS),
)


def limit_examples(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def _iterate_paths(tree, path=()):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield *path, key
        yield from _iterate_paths(tree[key], (*path, key))


@st.composite
def mutate_tree(draw, tree):
    """Return a copy of the nested dicts and lists `tree`, with one entry removed or replaced."""
    tree = table = copy.deepcopy(tree)
    *path, last = draw(st.sampled_from(list(_iterate_paths(tree))))
    for key in path:
        table = table[key]
    if draw(st.integers(0, 4)):
        table[last] = draw(VALUES)
    else:
        del table[last]
    return tree


@st.composite
def splice_bytes(draw, data):
    """Return `data` with up to four consecutive bytes replaced."""
    start = draw(st.integers(0, len(data)))
    middle = draw(st.binary(max_size=4) | st.sampled_from([b"[" * 9999, b"9" * 9999]))
    return data[:start] + middle + data[start + draw(st.integers(0, 4)) :]


def corrupt_document(tree, write):
    return mutate_tree(tree).map(lambda t: write(t).encode()) | splice_bytes(write(tree).encode())
