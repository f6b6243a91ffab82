"""Axes and marks in SVG. Positions are percentages, so a plot resizes and its text does not."""

import math
from collections.abc import Iterable
from xml.etree.ElementTree import Element

import numpy as np

from ssglm.report.markup import create_element

Points = Iterable[tuple[float, float]]
_MAX_TICKS = 7


class Axis:
    """A range that covers the values, with a margin, and round ticks within it."""

    def __init__(self, values: Iterable[float]) -> None:
        values = list(values)
        low, high = min(values), max(values)
        is_constant = high - low <= 1e-9 * abs(high)
        margin = (abs(high) or 1) / 10 if is_constant else (high - low) / 20
        self.low, self.high = low - margin, high + margin
        min_step = (self.high - self.low) / _MAX_TICKS
        unit = 10.0 ** math.floor(math.log10(min_step))
        step = next((unit * k for k in (1, 2, 5) if unit * k >= min_step), unit * 10)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        self.ticks = {k * step: _format_tick(k * step, plain=1e-3 <= step < 1e5) for k in steps}

    def to_percent(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)

    def format_x(self, value: float) -> str:
        return f"{self.to_percent(value):.2f}%"

    def format_y(self, value: float) -> str:
        return f"{100 - self.to_percent(value):.2f}%"

    def render_vertical_line(self, value: float, css: str) -> Element:
        x = self.format_x(value)
        return create_element("line", x1=x, x2=x, y2="100%", css=css)

    def render_labels(self, y: str) -> list[Element]:
        return [
            create_element("text", t, x=self.format_x(v), y=y, dy=14) for v, t in self.ticks.items()
        ]


class Plot:
    def __init__(self, x: Axis, y: Axis) -> None:
        self.x, self.y, self._marks = x, y, x.render_labels("100%")
        for value, text in y.ticks.items():
            self.add_horizontal_line(value, "grid")
            self._add_mark("text", text, x=-6, y=y.format_y(value), dy=4, css="end")

    def _add_mark(self, name: str, /, *children: Element | str, **attributes: object) -> None:
        self._marks.append(create_element(name, *children, **attributes))

    def add_horizontal_line(self, y: float, css: str) -> None:
        self._add_mark("line", x2="100%", y1=self.y.format_y(y), y2=self.y.format_y(y), css=css)

    def add_vertical_line(self, x: float, css: str) -> None:
        self._marks.append(self.x.render_vertical_line(x, css))

    def add_points(self, points: Points, css: str) -> None:
        for x, y in points:
            self._add_mark("circle", cx=self.x.format_x(x), cy=self.y.format_y(y), r=4, css=css)

    def add_line(self, points: Points, css: str) -> None:
        self._add_path("polyline", points, css)

    def add_area(self, points: Points, css: str) -> None:
        self._add_path("polygon", points, css)

    def _add_path(self, shape: str, points: Points, css: str) -> None:
        pairs = (f"{self.x.to_percent(x):.2f},{100 - self.y.to_percent(y):.2f}" for x, y in points)
        line = create_element(shape, points=" ".join(pairs), css=css)
        self._add_mark("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none")

    def add_rectangle(self, xs: tuple[float, float], ys: tuple[float, float], css: str) -> None:
        width, height = (
            f"{abs(axis.to_percent(a) - axis.to_percent(b)):.2f}%"
            for axis, (a, b) in ((self.x, xs), (self.y, ys))
        )
        x, y = self.x.format_x(min(xs)), self.y.format_y(max(ys))
        self._add_mark("rect", x=x, y=y, width=width, height=height, css=css)

    def render_figure(self, title: str, caption: str, x_label: str) -> Element:
        label = create_element("text", x_label, x="50%", y="100%", dy=34)
        svg = create_element("svg", *self._marks, label, role="img", **{"aria-label": title})
        gutter = 10 + 7 * max(map(len, self.y.ticks.values()))
        return create_element(
            "figure",
            create_element("figcaption", title, create_element("span", caption, css="note")),
            create_element("div", svg, css="plot", style=f"padding-left:{gutter}px"),
        )


def _format_tick(value: float, *, plain: bool) -> str:
    text = f"{value:,.10g}"
    if value and not plain:
        text = np.format_float_scientific(value, 9, trim="-", exp_digits=1).replace("+", "")
    return text.replace(".e", "e").replace("-", "\N{MINUS SIGN}")
