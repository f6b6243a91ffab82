import numpy as np
import pandas as pd
import pytest

from mpc.errors import InputError
from parties.formula import encode_response, encode_terms, find_usable_rows, plan_model

pytestmark = pytest.mark.filterwarnings("error")

TABLES = {"insurer": ["y", "e", "w", "zone"], "bank": ["income", "kids"], "shop": ["a & b"]}
FRAME = pd.DataFrame(
    {
        "y": [1, 0, 2, np.nan, np.nan, 3],
        "a": [1, -1, np.nan, 1, -1, np.nan],
        "n": pd.array([0, 0, 2, 2, None, 0], "Int64"),
        "g": pd.Categorical(["u", "v", None, "u", "v", "w"]),
        "flag": pd.array([True, False, None, True, False, True], "boolean"),
        "said": pd.Categorical(["yes", "no", "no", "no", None, "yes"]),
    }
)


def create_plan(formula, *where):
    return plan_model(formula, None, None, {"p": list(FRAME)}, where)


@pytest.mark.parametrize("operator", ["and", "&", "&&"])
def test_a_filter_is_split_between_its_parties(operator):
    where = [f"y > 0 {operator} (income < 1e6 {operator} `a & b` != 'x|y')", "0 < e <= 1"]
    plan = plan_model("y ~ zone", None, None, TABLES, where)
    assert [(row_filter.party, row_filter.condition.text) for row_filter in plan.filters] == [
        ("insurer", "y > 0"),
        ("bank", "income < 1000000.0"),
        ("shop", "Q('a & b') != 'x|y'"),
        ("insurer", "0 < e <= 1"),
    ]
    assert plan.parties == ("insurer", "bank", "shop")
    assert [plan.get_columns(p) for p in TABLES] == [("y", "zone", "e"), ("income",), ("a & b",)]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("y > 0 or income > 0", "the filter .* mixes the columns of different parties"),
        ("incom > 0", "did you mean 'income'"),
        ("y = 0", "not a valid expression"),
        ("", "not a valid expression"),
        ("1 > 0", "uses no column"),
        ("y.any()", "not allowed"),
    ],
)
def test_invalid_filters_are_rejected(where, message):
    with pytest.raises(InputError, match=message):
        plan_model("y ~ zone", None, None, TABLES, [where])


def test_dot_excludes_offset_weights_and_id():
    plan = plan_model("y ~ . - id", "log(e)", "w", TABLES, ["kids > 0"], ids=["id"])
    assert [term.name for term in plan.terms] == ["zone", "income", "kids", "a & b"]
    with pytest.raises(InputError, match="ID column cannot be used"):
        plan_model("y ~ id", None, None, TABLES, ids=["id"])


def test_a_column_is_categorical_if_that_is_its_only_use():
    plan = plan_model(
        "y ~ C(zone) + C(w > 1) + C(kids, Sum):C(income) + income", None, None, TABLES
    )
    assert [plan.get_categorical_columns(party) for party in TABLES] == [("zone",), ("kids",), ()]


@pytest.mark.parametrize(
    ("formula", "where", "expected_rows", "missing_count", "filtered_count"),
    [
        ("y ~ g", [], [0, 1, 5], 3, 0),
        ("y ~ 1", ["a > 0"], [0], 3, 2),
        ("y ~ 1", ["a > 0 | n > 0"], [0, 2], 3, 1),
        ("y ~ 1", ["not (a > 0 and n > 0)"], [0, 1, 5], 2, 1),
        ("y ~ 1", ["a > 0", "n > 0"], [], 2, 4),
        ("y ~ 1", ["g != 'u'"], [1, 5], 2, 2),
        ("y ~ 1", ["g not in ['u', 'v']"], [5], 1, 4),
        ("y ~ 1", ["flag"], [0, 5], 2, 2),
        ("y ~ 1", ["~said"], [1, 2], 2, 2),
        ("y ~ 1", ["log(a) >= 0"], [0], 3, 2),
        ("y ~ 1", ["y / n > 0 and n > 0"], [2], 2, 3),
    ],
)
def test_row_exclusion_matches_r(formula, where, expected_rows, missing_count, filtered_count):
    usable = find_usable_rows(create_plan(formula, *where), "p", FRAME)
    assert np.flatnonzero(usable.mask).tolist() == expected_rows
    assert (usable.missing_count, usable.filtered_count) == (missing_count, filtered_count)


@pytest.mark.parametrize("where", ["a", "g", "a + 1 or n > 0"])
def test_a_filter_must_be_a_condition(where):
    with pytest.raises(InputError, match="is not a condition"):
        find_usable_rows(create_plan("y ~ 1", where), "p", FRAME)


def test_only_retained_rows_are_encoded():
    plan = create_plan("log(y) ~ g + flag + C(flag) + C(n, Treatment(2)) + log(y * 1)", "y > 0")
    frame = FRAME[find_usable_rows(plan, "p", FRAME).mask]
    encoded = encode_terms(plan, "p", frame, spanned=True)
    assert encoded.names == ("g[T.w]", "flag", "log(y * 1)")
    assert encoded.matrix.tolist() == [[0, 1], [1, 1], [0, np.log(3)]]
    assert [codes.tolist() for codes in encoded.level_codes] == [[0, 1], [0, 0], [0, 0]]
    assert encode_response(plan, frame)[0].tolist() == [0, np.log(3)]
    with pytest.raises(InputError, match="no rows are left"):
        encode_terms(plan, "p", frame[:0], spanned=True)


def test_nullable_integers_have_integer_level_names():
    plan = create_plan("y ~ C(n) + C(n + 1)")
    frame = FRAME[find_usable_rows(plan, "p", FRAME).mask]
    assert encode_terms(plan, "p", frame, spanned=True).names == ("C(n)[T.2]", "C(n + 1)[T.3]")
