"""Splits a formula's right-hand side into names, expressions, literals and operators."""

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from mpc.errors import InputError
from parties.formula.limits import MAX_DEPTH
from parties.formula.parser.parsing import QUOTED, create_depth_error, parse_source, quote_fragment

_TOKEN_PATTERN = re.compile(rf"{QUOTED}|[\w.]+|\*\*|%in%|\S", re.DOTALL)
_BRACKET_PATTERN = re.compile(rf"{QUOTED}|[()\[\]{{}}]", re.DOTALL)
_OPERATORS = ("+", "-", "*", "/", "%in%", ":", "**", "^", ".", "(", ")", "[", "]")


class Token(NamedTuple):
    kind: Literal["name", "expression", "literal", "operator"]
    text: str


ONE = Token("literal", "1")


def create_syntax_error(reason: str) -> InputError:
    return InputError(f"the formula is not valid: {reason[:200]}")


def tokenize(text: str) -> list[Token]:
    """Return the tokens of `text`, with `0` as `- 1`."""
    tokens, depth, power_count = list(_scan_tokens(text)), 0, 0
    for lexeme in (token.text for token in tokens if token.kind == "operator"):
        depth += (lexeme in "([") - (lexeme in ")]")
        power_count += lexeme in ("**", "^")
        if max(depth, power_count) > MAX_DEPTH:
            raise create_depth_error(text)
    return tokens


def _scan_tokens(text: str) -> Iterator[Token]:
    end = 0
    while match := _TOKEN_PATTERN.search(text, end):
        lexeme, end = match[0], match.end()
        if lexeme in _OPERATORS:
            yield Token("operator", lexeme)
        elif lexeme == "0":
            yield from (Token("operator", "-"), ONE)
        elif lexeme in ("`", "'", '"'):
            raise create_syntax_error(f"a {lexeme} is not closed")
        elif lexeme[0] == "`":
            yield Token("name", lexeme[1:-1])
        elif lexeme[0] in "'\"" or re.fullmatch(r"[0-9.]+", lexeme):
            yield Token("literal", lexeme)
        elif lexeme == "{":
            end = _find_closing_bracket(text, match.start())
            yield Token("expression", _normalize_source(text[match.end() : end - 1]))
        elif not re.match(r"[\w.]", lexeme):
            raise _create_symbol_error(lexeme)
        elif text.startswith(("(", "["), end):
            while text.startswith(("(", "["), end):
                end = _find_closing_bracket(text, end)
            yield Token("expression", _normalize_source(text[match.start() : end]))
        else:
            yield Token("name", lexeme)


def _create_symbol_error(symbol: str) -> InputError:
    if symbol in "|~":
        return InputError("a formula has one '~' and no '|': response ~ terms")
    if symbol in "<>=!&":
        return InputError("put a comparison inside I(), as in I(age > 60)")
    return create_syntax_error(f"{quote_fragment(symbol)} is not an operator")


def _find_closing_bracket(text: str, start: int) -> int:
    """Return the index after the bracket that closes `text[start]`. Inner pairs are unchecked."""
    depth = 0
    for match in _BRACKET_PATTERN.finditer(text, start):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if not depth:
            if text[start] + match[0] not in ("()", "[]", "{}"):
                break
            return match.end()
    raise create_syntax_error("its brackets do not match")


def _normalize_source(source: str) -> str:
    """Return `source` as Python prints it, so that a term's name does not depend on spacing."""
    placeholder = "_q" + "x" * max(map(len, re.findall("_q(x*)", source)), default=0) + "x"
    names: list[str] = []

    def replace_backticks(match: re.Match[str]) -> str:
        if match[0][0] != "`":
            return match[0]
        names.append(match[0])
        return f" {placeholder}{len(names) - 1} "

    error_prefix = str(create_syntax_error(f"{quote_fragment(source)} is not an expression"))
    escaped = re.sub(QUOTED, replace_backticks, source)
    printed = ast.unparse(parse_source(source, escaped, error_prefix))
    try:
        return re.sub(rf"{placeholder}(\d+)", lambda match: names[int(match[1])], printed)
    except ValueError, IndexError:
        raise InputError(error_prefix) from None
