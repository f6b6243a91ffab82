import json

import numpy as np
import pandas as pd
import pytest

from mpc.errors import InputError
from parties.formula import (
    compute_saved_offset,
    encode_saved,
    get_saved_categorical,
    get_saved_columns,
)
from parties.formula.state import _compute_checksum
from support.formulas import encode_with_state

pytestmark = pytest.mark.filterwarnings("error")

ROWS = np.arange(60)
DATA = pd.DataFrame(
    {
        "y": 1,
        "x": np.random.default_rng(0).uniform(1, 9, 60),
        "car value": ROWS / 7,
        "zone": ROWS % 3 + 1,
        "kids": pd.Categorical(np.array(["0", "01", "2", "3+"])[ROWS % 4]),
        "said": pd.Categorical(np.where(ROWS % 5, "TRUE", "FALSE")),
        "flag": ROWS % 2 == 0,
        "day": pd.to_datetime(ROWS % 4, unit="D"),
    }
)


def fit_encoding(terms, offset=None, data=DATA):
    return encode_with_state(terms, data, offset)


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        ".",
        "0 + kids:said + x:C(zone)",
        "C(zone, Sum) + C(kids, Treatment('2')) + C(day) + C(flag) + C(x > 5) + C(zone / 2, Poly)",
        "C(zone, levels=[3, 9, 1, 2]) + where(kids == '0', 'none', kids)",
        "center(x) + I(scale(log(x)) ** 2) + standardize(`car value`) + scale(zone, center=2)",
        "poly(x, 3):said + poly(zone, 2, raw=True) + poly(center(day), 2)",
        "bs(x, df=6) + bs(`car value`, knots=[2], degree=1, include_intercept=True)",
        "cr(x, df=4, constraints='center') + cc(`car value`, df=3)",
    ],
)
def test_saved_encoding_reproduces_any_row_subset(terms):
    matrix, state = fit_encoding(terms)
    for rows in (ROWS, [7], [31, 2], []):
        frame = DATA.iloc[rows][list(get_saved_columns(state))]
        np.testing.assert_allclose(encode_saved(state, frame), matrix[:, rows], rtol=0, atol=1e-15)


def test_offset_is_saved_with_its_transform_state():
    _, state = fit_encoding("C(zone) + said + flag", "center(x)")
    assert get_saved_columns(state) == ("zone", "said", "flag", "x")
    assert get_saved_columns(state, offset=False) == ("zone", "said", "flag")
    assert get_saved_categorical(state) == ("zone", "said")
    assert compute_saved_offset(state, pd.DataFrame({"x": [0]})) == pytest.approx(
        [-DATA["x"].mean()]
    )
    assert compute_saved_offset(fit_encoding("x")[1], DATA[:2]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("term", "values", "expected"),
    [
        ("kids", [2, 1], [[0, 1], [1, 0], [0, 0]]),
        ("kids", [2.0], [[0], [1], [0]]),
        ("I(kids == '01')", [1, 5], [[1, 0]]),
        ("I(kids in ['2', '3+'])", [2, 0], [[1, 0]]),
        ("C(zone)", [3.0], [[0], [1]]),
        ("C(zone)", ["2", "3.0"], [[1, 0], [0, 1]]),
        ("said", [True, False], [[1, 0]]),
        ("said", ["True"], [[1]]),
        ("flag", ["FALSE", "TRUE"], [[0, 1]]),
        ("C(flag)", [1], [[1]]),
        ("I(zone + 1)", pd.Categorical([5]), [[6]]),
    ],
)
def test_saved_encoding_accepts_other_column_types(term, values, expected):
    _, state = fit_encoding(term)
    frame = pd.DataFrame({get_saved_columns(state)[0]: values})
    assert encode_saved(state, frame).tolist() == expected


@pytest.mark.parametrize(
    ("term", "values", "message", "private"),
    [
        ("kids", ["secret", "0", "secret"], "2 row.* level of 'kids'", "['secret']"),
        ("C(zone)", ["1", "secret"], "1 row.* level of 'zone'", "['secret']"),
        ("C(zone + 1)", [1, 76], "1 row.* level of 'zone'", "77"),
        ("x", ["1", "2"], "'x' holds text, but held numbers", ""),
        ("day", [20240101], "holds numbers, but held dates", ""),
        ("flag", ["secret"], "holds text", ""),
        ("kids", ["0", None], "blank in 1 row", ""),
        ("bs(x, df=4, extrapolation='raise')", [5, 99], "1 row.* beyond the range", ""),
    ],
)
def test_rows_that_the_model_cannot_score_are_refused(term, values, message, private):
    _, state = fit_encoding(term)
    with pytest.raises(InputError, match=message) as caught:
        encode_saved(state, pd.DataFrame({get_saved_columns(state)[0]: values}))
    assert "secret" not in str(caught.value)
    assert private in caught.value.private


def test_number_matching_two_levels_is_rejected():
    _, state = fit_encoding("g", data=pd.DataFrame({"y": 1, "g": ["1", "01", "a"]}))
    assert encode_saved(state, pd.DataFrame({"g": ["01", "1"]})).tolist() == [[0, 1], [0, 0]]
    with pytest.raises(InputError, match="more than one level"):
        encode_saved(state, pd.DataFrame({"g": [1]}))


def test_splines_extrapolate_outside_their_range():
    data = pd.DataFrame({"y": 1, "x": [0, 0, 0, 0.5, 1]})
    _, state = fit_encoding("bs(x, df=3)", data=data)
    # The Bernstein polynomials 3x(1-x)^2, 3x^2(1-x) and x^3.
    extrapolated = encode_saved(state, pd.DataFrame({"x": [2, -1]}))
    assert extrapolated.T.tolist() == [[6, -12, 8], [-12, 6, -1]]
    _, knot_on_boundary = fit_encoding("bs(x, df=4)", data=data)
    with pytest.raises(InputError, match="beyond the range"):
        encode_saved(knot_on_boundary, pd.DataFrame({"x": [-1]}))


def update_with_checksum(state, **changes):
    body = {key: value for key, value in {**state, **changes}.items() if key != "checksum"}
    return {**body, "checksum": _compute_checksum(body)}


def test_damaged_states_are_refused(tmp_path):
    _, state = fit_encoding("scale(x) + kids")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    invalid_states = [
        None,
        [],
        "state",
        {},
        json.loads(json.dumps(state).replace('"ddof": 1', '"ddof": 2')),
    ]
    for key in state.keys() - {"checksum", "offset"}:
        invalid_states += [
            update_with_checksum(state, **{key: invalid_value})
            for invalid_value in (None, 7, "x", [[]], {"x": 1}, {})
        ]
    invalid_states += [
        update_with_checksum(state, learnt={"scale(x)": {"ddof": 1, "center": "x", "scale": 1}}),
        update_with_checksum(state, levels={"kids": ["0", "2", "01", "3+"]}),
        update_with_checksum(state, factors=[{"expression": code}]),
        update_with_checksum(state, offset={"expression": code}),
    ]
    for invalid_state in invalid_states:
        with pytest.raises(InputError):
            encode_saved(invalid_state, DATA)
    assert not list(tmp_path.iterdir())
