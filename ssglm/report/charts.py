"""The charts of a hold-out and of a sweep."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from mpc.models.inference.estimates import Band
from mpc.models.inference.power_profile import CHI_SQUARED, interpolate_profile
from ssglm.report.data import PowerProfile
from ssglm.report.plot import Axis, Plot

_CURVE_POINTS = 150


def _compute_rates(bands: Sequence[Band]) -> tuple[list[float], list[float]]:
    """Return the actual and expected totals per unit of exposure."""
    return (
        [band.actual / band.exposure if band.exposure else 0.0 for band in bands],
        [band.expected / band.exposure if band.exposure else 0.0 for band in bands],
    )


def plot_lift(bands: Sequence[Band]) -> Element:
    (actual, expected), band_numbers = _compute_rates(bands), range(1, len(bands) + 1)
    x_axis = Axis([0.7, len(bands) + 0.3])
    x_axis.ticks = {band_number: str(band_number) for band_number in band_numbers}
    plot = Plot(x_axis, Axis([0, *actual, *expected]))
    for band_number, rate in zip(band_numbers, actual, strict=True):
        plot.add_rectangle((band_number - 0.32, band_number + 0.32), (0, rate), "bar")
    points = list(zip(band_numbers, expected, strict=True))
    plot.add_line(points, "expected")
    plot.add_points(points, "expected")
    caption = "Actual (bars) and expected (line), per unit of exposure"
    return plot.render_figure("Lift", caption, "Band, from lowest prediction to highest")


def plot_calibration(bands: Sequence[Band]) -> Element:
    actual, expected = _compute_rates(bands)
    axis = Axis([*actual, *expected])
    plot = Plot(axis, axis)
    plot.add_line([(axis.low, axis.low), (axis.high, axis.high)], "guide")
    plot.add_points(zip(expected, actual, strict=True), "mark")
    caption = "Actual against expected, which agree on the dashed line"
    return plot.render_figure("Calibration", caption, "Expected, per unit of exposure")


def plot_power_profile(profile: PowerProfile) -> list[Element]:
    """Plot the whole grid, and a detail view: with many rows the interval is very narrow."""
    powers, curve = interpolate_profile(profile.scores)
    maximum, (first, last) = curve.max(), (min(profile.scores), max(profile.scores))
    low, high = profile.interval[0] or first, profile.interval[1] or last
    margin = max((high - low) / 2, 0.001)
    views = [
        (first, last, "Profile log-likelihood", "Less its maximum; a dot for each power tried"),
        (low - margin, high + margin, "Near the best power", "The 95% interval is shaded"),
    ]
    figures = []
    for start, end, title, caption in views:
        is_visible = (start <= powers) & (powers <= end)
        if not is_visible.any():
            continue
        xs, ys = powers[is_visible], curve[is_visible] - maximum
        plot = Plot(Axis(xs), Axis([*ys, 0, -CHI_SQUARED / 2]))
        x_range = max(low, xs[0]), min(high, xs[-1])
        plot.add_rectangle(x_range, (plot.y.low, plot.y.high), "interval")
        plot.add_vertical_line(profile.best_power, "expected")
        if (start, end) != (first, last):
            plot.add_horizontal_line(-CHI_SQUARED / 2, "guide")
        stride = len(xs) // _CURVE_POINTS + 1
        plot.add_line([*zip(xs[::stride], ys[::stride], strict=True), (xs[-1], ys[-1])], "mark")
        points = [(q, float(y - maximum)) for q, y in profile.scores.items() if start <= q <= end]
        plot.add_points(points, "mark")
        figures.append(plot.render_figure(title, caption, "Tweedie power"))
    return figures
