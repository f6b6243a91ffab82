"""Expands a formula's right-hand side into terms, within limits.

The operators are R's, and the order of the terms is formulaic's. Its parser is not used, as it
needs pandas and SciPy, which would double the time of an analyst's small job.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, product

from mpc.errors import InputError
from parties.formula.limits import MAX_ORDER, MAX_PRODUCTS
from parties.formula.parser.parsing import create_depth_error
from parties.formula.parser.syntax import (
    Expression,
    parse_expression,
    quote_fragment,
    resolve_column,
)
from parties.formula.parser.tokens import ONE, Token, create_syntax_error, tokenize

_MAX_COPIES = 30 * MAX_PRODUCTS  # Copying a term is cheaper than multiplying one out.
_CLOSING = {"(": ")", "[": "]"}
_Term = tuple[Token, ...]
_Terms = dict[frozenset[Token], _Term]  # An ordered set, in which a:b is b:a.


def expand_terms(
    text: str,
    known_names: Collection[str],
    unused_columns: Sequence[str],
    id_columns: Collection[str],
) -> list[tuple[Expression, ...]]:
    """Return each term's factors, by ascending degree. The intercept has no factors.

    `.` expands to `unused_columns`. `id_columns` may appear only in subtracted terms.
    """
    try:
        tokens = [ONE, Token("operator", "+"), *tokenize(text)]
        parser = _TermParser(tokens, known_names, unused_columns, id_columns)
        terms = parser.parse_formula()
    except RecursionError, MemoryError:
        raise create_depth_error(text) from None
    expanded: dict[frozenset[str], tuple[Expression, ...]] = {}
    for term in sorted(terms.values(), key=_get_degree):
        for kind, name in term:
            if name in id_columns and name not in known_names:
                raise InputError(f"the ID column cannot be used as a term: {quote_fragment(name)}")
            if kind == "literal" and name != ONE.text:
                raise InputError(f"{quote_fragment(name)} is not a term; put arithmetic inside I()")
        names = [factor.text for factor in term if factor != ONE]
        parts = (parser.expressions.get(n) or resolve_column(n, known_names) for n in names)
        expanded.setdefault(frozenset(names), tuple(parts))
    return list(expanded.values())


def _get_degree(term: _Term) -> int:
    return sum(factor.kind != "literal" for factor in term)


def _create_terms(factor_lists: Iterable[Iterable[Token]]) -> _Terms:
    terms: _Terms = {}
    for factors in factor_lists:
        term = tuple(dict.fromkeys(factors))
        if len(term) > MAX_ORDER and len(set(term) - {ONE}) > MAX_ORDER:
            raise InputError(f"an interaction may have at most {MAX_ORDER} factors")
        terms.setdefault(frozenset(term), term)
    return terms


def _add_terms(terms: _Terms, others: _Terms) -> None:
    for key, term in others.items():
        terms.setdefault(key, term)


def _reject_constant(terms: _Terms) -> _Terms:
    """Reject `x:(1 + a)`, which includes the term x in formulaic but not in R."""
    if frozenset([ONE]) in terms:
        raise create_syntax_error("1 cannot be part of an interaction; write x + x:a for x:(1 + a)")
    return terms


class _TermParser:
    """Recursive-descent parser. Each operator's cost is checked against the limits in advance."""

    def __init__(
        self,
        tokens: list[Token],
        known_names: Collection[str],
        unused_columns: Sequence[str],
        id_columns: Collection[str],
    ) -> None:
        self.expressions: dict[str, Expression] = {}
        self._tokens = tokens[::-1]
        self._known_names = known_names
        self._unused_columns = unused_columns
        self._id_columns = id_columns
        self._product_count = self._copy_count = 0
        self._is_subtracting, self._has_intercept = False, True

    def parse_formula(self) -> _Terms:
        terms = self._parse_sum()
        self._expect_closing("")
        # As in R, the last 0 or 1 decides the intercept, even from inside brackets.
        terms.pop(frozenset([ONE]), None)
        return _create_terms([[ONE]] * self._has_intercept) | terms

    def _accept_operator(self, *operators: str) -> str:
        tokens = self._tokens
        if tokens and tokens[-1].kind == "operator" and tokens[-1].text in operators:
            return tokens.pop().text
        return ""

    def _expect_closing(self, bracket: str) -> None:
        """Consume the closing `bracket`. If it is empty, require the end of the formula."""
        closing = self._accept_operator(*_CLOSING.values())
        if self._tokens and not closing:
            quoted = quote_fragment(self._tokens[-1].text)
            raise create_syntax_error(f"an operator is missing before {quoted}")
        if closing != bracket:
            raise create_syntax_error("its brackets do not match")

    def _charge_cost(self, product_count: int, *copied: _Terms) -> None:
        self._product_count += product_count
        self._copy_count += sum(map(len, copied))
        if self._product_count > MAX_PRODUCTS or self._copy_count > _MAX_COPIES:
            raise InputError("the formula expands to too many terms")

    def _parse_signs(self) -> str:
        return "".join(iter(lambda: self._accept_operator("+", "-"), ""))

    def _parse_sum(self) -> _Terms:
        terms: _Terms = {}
        signs = self._parse_signs() or "+"
        while signs:
            negative = signs.count("-") % 2 == 1
            self._is_subtracting ^= negative
            others = self._parse_product()
            self._is_subtracting ^= negative
            self._charge_cost(0, others)
            if negative:
                for key in others:
                    terms.pop(key, None)
            else:
                _add_terms(terms, others)
            signs = self._parse_signs()
        return terms

    def _parse_product(self) -> _Terms:
        terms = self._parse_nesting()
        while operator := self._accept_operator("*", "/"):
            others = self._parse_nesting()
            if operator == "*":
                crossed = self._cross_terms(terms, others)
                _add_terms(terms, others)
                _add_terms(terms, crossed)
            else:
                _add_terms(terms, self._nest_terms(operator, terms, others))
        return terms

    def _parse_nesting(self) -> _Terms:
        terms = self._parse_interaction()
        while self._accept_operator("%in%"):
            terms = self._nest_terms("%in%", self._parse_interaction(), _reject_constant(terms))
        return terms

    def _nest_terms(self, operator: str, outer: _Terms, inner: _Terms) -> _Terms:
        if not outer:
            raise create_syntax_error(f"{quote_fragment(operator)} has nothing to nest terms in")
        self._charge_cost(len(outer))
        return self._cross_terms(_create_terms([chain(*outer.values())]), inner)

    def _parse_interaction(self) -> _Terms:
        terms = self._parse_power()
        while self._accept_operator(":"):
            _reject_constant(terms)
            terms = self._cross_terms(terms, _reject_constant(self._parse_power()))
        return terms

    def _parse_power(self) -> _Terms:
        terms = self._parse_operand()
        if not self._accept_operator("**", "^"):
            return terms
        has_intercept = self._has_intercept
        exponent = list(self._parse_operand().values())
        self._has_intercept = has_intercept  # An exponent of 1 is not an intercept.
        for power in range(1, MAX_ORDER + 1):
            is_match = exponent == [(Token("literal", str(power)),)]
            if is_match and not self._accept_operator("**", "^"):
                return self._cross_terms(*[terms] * power)
        message = f"the power of a sum of terms must be a whole number from 1 to {MAX_ORDER}"
        raise InputError(message)

    def _cross_terms(self, *sets: _Terms) -> _Terms:
        self._charge_cost(math.prod(map(len, sets)), *sets)
        combinations = product(*(terms.values() for terms in sets))
        return _create_terms(chain(*parts) for parts in combinations)

    def _parse_operand(self) -> _Terms:
        if bracket := self._accept_operator(*_CLOSING):
            terms = self._parse_sum()
            self._expect_closing(_CLOSING[bracket])
            return terms
        if self._accept_operator("."):
            self._charge_cost(len(self._unused_columns))
            return _create_terms([Token("name", name)] for name in self._unused_columns)
        if not self._tokens:
            raise create_syntax_error("it ends where a term should follow")
        # Terms that are subtracted are checked too: a typo there would leave a column in.
        kind, text = token = self._tokens.pop()
        if kind == "operator":
            raise create_syntax_error(f"a term is missing before {quote_fragment(text)}")
        if kind == "expression":
            self.expressions[text] = parse_expression(text, self._known_names, factor=True)
            token = Token("name", text)  # {x} is x.
        elif kind == "name" and text not in self._id_columns:
            resolve_column(text, self._known_names)
        elif token == ONE:
            self._has_intercept = not self._is_subtracting
        return _create_terms([[token]])
