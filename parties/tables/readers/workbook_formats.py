"""Finds the cells of a sheet whose number format adds leading zeros. calamine gives no formats."""

import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

# Quoted text, an escaped character, a colour or locale, spacing, or else one character.
_FORMAT_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].|.')


def read_padding_formats(path: Path, sheet_name: str) -> dict[tuple[int, int], list[str]]:
    """Return the format's tokens by (row, column), both counted from 0 at A1."""
    with zipfile.ZipFile(path) as archive:
        styles = _read_padding_styles(archive)
        if not styles:
            return {}
        formats, row_index = {}, -1
        with archive.open(_find_sheet_part(archive, sheet_name)) as stream:
            for _, row in ElementTree.iterparse(stream):
                if row.tag.rpartition("}")[2] != "row":
                    continue
                row_index, column = int(row.get("r", row_index + 2)) - 1, -1
                for cell in row:
                    letters = cell.get("r", "").rstrip("0123456789").encode()
                    column = parse_column_letters(letters) - 1 if letters else column + 1
                    if tokens := styles.get(int(cell.get("s", 0))):
                        formats[row_index, column] = tokens
                row.clear()
        return formats


def parse_column_letters(letters: bytes) -> int:
    """Return 1 for `A`, and 27 for `AA`."""
    return sum((letter - ord("A") + 1) * 26**index for index, letter in enumerate(letters[::-1]))


def format_padded_number(digits: str, tokens: list[str]) -> str:
    """Return what the cell shows: `7` in `000-00` is `000-07`."""
    displayed, first_placeholder = "", min(tokens.index(t) for t in ("0", "#") if t in tokens)
    for index, token in reversed(list(enumerate(tokens))):
        if token in ("0", "#"):
            cut = 0 if index == first_placeholder else -1
            digits, token = digits[:cut], digits[cut:] or token.strip("#")
        elif token[0] in "[_*,":
            token = ""
        displayed = token.strip('"').removeprefix("\\") + displayed
    return displayed


def _parse_part(archive: zipfile.ZipFile, suffix: str) -> ElementTree.Element:
    names = [name for name in archive.namelist() if name.lower().endswith(suffix)]
    return ElementTree.fromstring(archive.read(min(names, key=len)) if names else b"<none/>")


def _read_padding_styles(archive: zipfile.ZipFile) -> dict[int, list[str]]:
    """Return the tokens of each style whose integer part has several `0` placeholders."""
    root, formats = _parse_part(archive, "/styles.xml"), {}
    for number_format in root.iterfind("{*}numFmts/{*}numFmt"):
        tokens = _FORMAT_TOKEN.findall(number_format.get("formatCode", ""))
        end = next((i for i, token in enumerate(tokens) if token in (*".;Ee",)), len(tokens))
        if tokens[:end].count("0") > 1:
            formats[number_format.get("numFmtId")] = tokens[:end]
    format_ids = (style.get("numFmtId") for style in root.iterfind("{*}cellXfs/{*}xf"))
    return {index: formats[key] for index, key in enumerate(format_ids) if key in formats}


def _find_sheet_part(archive: zipfile.ZipFile, sheet_name: str) -> str:
    sheets = _parse_part(archive, "/workbook.xml").iterfind("{*}sheets/{*}sheet")
    sheet = {sheet.get("name"): sheet for sheet in sheets}[sheet_name]
    attributes = {key.rpartition("}")[2]: value for key, value in sheet.items()}
    relations = _parse_part(archive, "/workbook.xml.rels")
    target = {item.get("Id"): item.attrib["Target"] for item in relations}[attributes["id"]]
    return target[1:] if target.startswith("/") else f"xl/{target}"
