"""Parses an expression's text into a Python syntax tree, within the nesting limit."""

import ast
import keyword
import re

from mpc.errors import InputError
from parties.formula.limits import MAX_DEPTH

QUOTED = r"""`[^`]*`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKEN = re.compile(rf"{QUOTED}|(?P<word>[\w.]+)|\S")
_RESERVED = "not", "True", "False", "None"  # Valid as or before an operand, so never a column.
_FULL_WIDTH_OFFSET = 0xFEE0
_R_OPERATORS = {  # By regular expression: the supported spelling.
    "%in%": "x in [1, 2], not x %in% c(1, 2)",
    "%/%": "// for %/%",
    "%%": "% for %%",
    "!(?!=)": "not for !",
    r"&&|\|\|": "and for &&, and or for ||",
}


def quote_fragment(text: str) -> str:
    """Return the formula fragment `text`, quoted and truncated for a one-line message."""
    text = " ".join(text.split())
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def create_depth_error(text: str) -> InputError:
    return InputError(f"{quote_fragment(text)} is nested more than {MAX_DEPTH} deep")


def parse_source(text: str, source: str, error_prefix: str) -> ast.expr:
    """Parse `source`, which is the user's `text` without backticks.

    `error_prefix` starts the message of a syntax error.
    """
    unquoted = re.sub(QUOTED, "''", source)
    if "#" in unquoted:
        raise InputError(f"'#' is not allowed in {quote_fragment(text)}")
    for pattern, replacement in _R_OPERATORS.items():
        if re.search(pattern, unquoted):
            raise InputError(f"{error_prefix}; write {replacement}")
    try:
        root = ast.parse(_escape_keywords(re.sub(r"[\r\n]", " ", source).strip()), mode="eval").body
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise create_depth_error(text) from None
        raise InputError(f"{error_prefix}; put unusual column names in backticks") from None
    except RecursionError, MemoryError:
        raise create_depth_error(text) from None
    level: list[ast.AST] = [root]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise create_depth_error(text)
    return root


def _escape_keywords(source: str) -> str:
    """Make each keyword that is in an operand's position, as in `C(class)`, parse as a name.

    Python recognises keywords before it normalises identifiers to NFKC, so a keyword with a
    full-width first letter gives a Name node with the keyword's own spelling.
    """
    expects_operand = True

    def escape_token(match: re.Match[str]) -> str:
        nonlocal expects_operand
        token = match[0]
        if not match["word"]:
            expects_operand = token[0] not in ")]}'\""
        elif token == "not":
            pass  # An operand follows the unary operator, and `in` follows the binary one.
        elif not expects_operand and keyword.iskeyword(token):
            expects_operand = True
        else:
            expects_operand = False
            return ".".join(map(_escape_name, token.split(".")))
        return token

    return _TOKEN.sub(escape_token, source)


def _escape_name(name: str) -> str:
    if keyword.iskeyword(name) and name not in _RESERVED:
        return chr(ord(name[0]) + _FULL_WIDTH_OFFSET) + name[1:]
    return name
