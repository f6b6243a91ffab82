"""Builds HTML and SVG as element trees, so that all text is escaped."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, tostring

from ssglm.report.summary import Cells, escape_unprintable


def create_element(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """Create an element. `css` is its class attribute. Text precedes any child elements."""
    element = Element(name, {"class" if k == "css" else k: str(v) for k, v in attributes.items()})
    text = "".join(child for child in children if isinstance(child, str))
    element.text = escape_unprintable(text)
    element.extend(child for child in children if not isinstance(child, str))
    return element


def serialize_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def render_note(text: str) -> Element:
    return create_element("p", text, css="note")


def render_facts(values: Mapping[str, str]) -> Element:
    pairs = ((create_element("dt", k), create_element("dd", v)) for k, v in values.items())
    return create_element("dl", *(create_element("div", *pair) for pair in pairs))


def render_table(
    cells: Cells, *, css: str = "figures", row_classes: Mapping[str, str] | None = None
) -> Element:
    """Render `cells` with row and column headers. `row_classes` maps a header to a CSS class."""
    header, *rows = cells
    body = create_element("tbody")
    for name, *values in rows:
        data_cells = (create_element("td", value.strip()) for value in values)
        row = create_element("tr", create_element("th", name, scope="row"), *data_cells)
        if row_classes and name in row_classes:
            row.set("class", row_classes[name])
        body.append(row)
    header_cells = (create_element("th", name, scope="col") for name in header)
    head = create_element("thead", create_element("tr", *header_cells))
    return create_element("div", create_element("table", head, body, css=css), css="scroll")
