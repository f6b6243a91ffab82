"""A formula's terms, and their order, against formulaic's parser."""

import random
import subprocess
import sys

import pytest
from formulaic import Formula

from mpc.errors import InputError
from parties.formula.parser.terms import expand_terms

COLUMNS = ["a", "b", "c", "d", "car value"]
OPERANDS = [*"abcd", "log( a+1 )", 'C(b,Treatment("n"))', "{a/b}", "I(`car value`*2)"]


def expand_factor_names(text):
    return [[factor.text for factor in term] for term in expand_terms(text, COLUMNS, COLUMNS, ())]


def draw_formula(rng, depth):
    if not depth:
        return rng.choice(OPERANDS)
    left, right = (draw_formula(rng, rng.randrange(depth)) for _ in "lr")
    operator = rng.choice(["+", "+", "-", "+-", "*", ":", "/"])
    return rng.choice(["{}", "{}", "({})", "({})**2"]).format(f"{left} {operator} {right}")


def test_operators_match_formulaic():
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choice(["{}", "0 + {}", "{} - 1", "-1 + {} + 1"]).format(draw_formula(rng, 3))
        try:
            terms = Formula(text)
        except TypeError:  # Terms nested in none.
            with pytest.raises(InputError, match="nothing to nest"):
                expand_factor_names(text)
        else:
            assert expand_factor_names(text) == [
                [f.expr for f in t.factors if f.expr != "1"] for t in terms
            ]


def test_quoted_level_may_contain_brackets_and_backticks():
    assert expand_factor_names("I(a=='(0, 5]') + I(b=='`')") == [
        [],
        ["I(a == '(0, 5]')"],
        ["I(b == '`')"],
    ]


@pytest.mark.parametrize("text", ["{a)", "(a]", "a)", "(a", "a + `b", "a $ b", "a * -b", "()"])
def test_invalid_syntax_is_rejected(text):
    with pytest.raises(InputError, match="not valid"):
        expand_factor_names(text)


def test_planning_does_not_import_formulaic_pandas_or_scipy():
    program = """
import sys, ssglm.cli.commands, parties.formula
parties.formula.plan_model("y ~ log(a) * C(b, Sum)", None, None, {"p": ["y", "a", "b"]})
sys.exit(" ".join({"formulaic", "pandas", "scipy"} & set(sys.modules)) or None)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
