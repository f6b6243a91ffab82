"""The coefficient plot: estimates and 95% intervals, in panels of similar magnitude."""

import math
import re
from collections import defaultdict
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ssglm.report.data import CoefficientTable
from ssglm.report.markup import create_element, render_note
from ssglm.report.plot import Axis

_MAX_MAGNITUDE_RATIO = 12  # The greatest ratio between the sizes of two variables on one axis.
_ROWS_PER_AXIS = 30  # The axis is repeated after this many rows, so that it stays visible.
_LEVEL_PATTERN = re.compile(r"\[.*?\](?=:|$)", re.DOTALL)


class _Term(NamedTuple):
    name: str
    estimate: float
    lower: float  # Without a standard error, both ends are the estimate.
    upper: float


def plot_coefficients(table: CoefficientTable) -> list[Element]:
    """Return the plot's elements, or an empty list if no term can be drawn."""
    terms = []
    for name, estimate, low, high in table.iter_intervals():
        if name != "Intercept" and name not in table.flagged and math.isfinite(estimate):
            bounds = (low, high) if math.isfinite(high - low) else (estimate, estimate)
            terms.append(_Term(name, estimate, *bounds))
    if not terms:
        return []
    panels = _group_panels(terms)
    omitted = {
        "the intercept": "Intercept" in table.terms,
        "aliased terms": table.aliased,
        "withheld terms": table.withheld,
        "flagged terms": table.flagged,
    }
    omitted_text = ", ".join(description for description, present in omitted.items() if present)
    has_lines = any(term.lower < term.upper for term in terms)
    sentences = {
        f"Estimates on the scale of the {table.link} link, per unit of each column.": True,
        "Lines are 95% Wald intervals; a dot is hollow if its interval includes zero.": has_lines,
        "A grey dot has no standard error.": any(term.lower == term.upper for term in terms),
        "Terms are grouped by magnitude, and each panel has its own axis.": len(panels) > 1,
        f"Not drawn: {omitted_text}.": omitted_text,
    }
    blocks = [render_note(" ".join(text for text, applies in sentences.items() if applies))]
    for panel in panels:
        axis = Axis([0, *(end for term in panel for end in (term.lower, term.upper))])
        for start in range(0, len(panel), _ROWS_PER_AXIS):
            rows = (_render_row(term, axis) for term in panel[start : start + _ROWS_PER_AXIS])
            labels = create_element("svg", *axis.render_labels("0"))
            scale = create_element("div", create_element("span"), labels, css="scale")
            blocks.append(create_element("div", *rows, scale, css="forest"))
    return blocks


def _group_panels(terms: list[_Term]) -> list[list[_Term]]:
    """Group `terms` by magnitude, largest first. A variable's levels stay in one panel."""
    sizes: defaultdict[str, float] = defaultdict(float)
    variables = [_LEVEL_PATTERN.sub("", term.name) for term in terms]
    for variable, term in zip(variables, terms, strict=True):
        sizes[variable] = max(sizes[variable], -term.lower, term.upper)
    panels = []
    while sizes:
        floor = max(sizes.values()) / _MAX_MAGNITUDE_RATIO
        members = {variable for variable, size in sizes.items() if size >= floor}
        panels.append([t for t, v in zip(terms, variables, strict=True) if v in members])
        for variable in members:
            del sizes[variable]
    return panels


def _render_row(term: _Term, axis: Axis) -> Element:
    rules = (axis.render_vertical_line(tick, "grid" if tick else "zero") for tick in axis.ticks)
    low, high = axis.format_x(term.lower), axis.format_x(term.upper)
    css = "bare" if term.lower == term.upper else "hollow" if term.lower < 0 < term.upper else ""
    interval = create_element("line", x1=low, x2=high, y1="50%", y2="50%", css="mark")
    x = axis.format_x(term.estimate)
    dot = create_element("circle", cx=x, cy="50%", r=4, css=f"mark {css}".strip())
    svg = create_element("svg", *rules, interval, dot)
    return create_element("div", create_element("span", term.name), svg)
