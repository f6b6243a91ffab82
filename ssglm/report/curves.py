"""Plots of each expectile coefficient against tau."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from ssglm.report.data import CoefficientTable
from ssglm.report.markup import create_element, render_note
from ssglm.report.plot import Axis, Plot

_MAX_PLOTS = 60


def plot_tau_curves(tables: Mapping[float | None, CoefficientTable]) -> list[Element]:
    """Plot the converged fits in `tables`; the others would be misleading."""
    converged = {tau: table for tau, table in tables.items() if tau and table.converged}
    points = defaultdict(list)
    for tau, table in converged.items():
        for term, *interval in table.iter_intervals():
            points[term].append((tau, *interval))
    terms = [term for term in points if math.isfinite(points[term][0][1])]
    figures = [_plot_curve(term, points[term]) for term in terms[:_MAX_PLOTS]]
    if not figures:
        return []
    legend = "Fits that did not converge are left out. " * (len(converged) < len(tables))
    legend += f"These are the first {_MAX_PLOTS} terms. " * (len(figures) == _MAX_PLOTS)
    legend += "Bands are 95% intervals at each tau, from sandwich standard errors."
    return [create_element("div", *figures, css="pair"), render_note(legend)]


def _plot_curve(term: str, points: Sequence[Sequence[float]]) -> Element:
    values = [value for _, *rest in points for value in rest if math.isfinite(value)]
    plot = Plot(Axis([point[0] for point in points]), Axis(values))
    lower = [(tau, low) for tau, _, low, _ in points if math.isfinite(low)]
    upper = [(tau, high) for tau, _, low, high in points if math.isfinite(low)]
    plot.add_area(lower + upper[::-1], "band")
    if plot.y.low < 0 < plot.y.high:
        plot.add_horizontal_line(0, "zero")
    plot.add_line([(tau, estimate) for tau, estimate, *_ in points], "mark")
    plot.add_points([(tau, estimate) for tau, estimate, *_ in points], "mark")
    return plot.render_figure(term, "", "tau")
