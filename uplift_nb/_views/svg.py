"""The shapes of static charts.

They hold no text and no background, and stretch to any width. Their labels are HTML, which keeps
its size in a narrow column and follows the page's theme.
"""

import base64
import math
from collections.abc import Iterable
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from uplift_nb._views.view import GREY, SKY, VERMILLION, Interval, Lane, Plot

# A place on an axis, from 0 to 1, and its label.
Tick = tuple[float, str]

# The units of a drawing's height. Its width is in columns.
HEIGHT = 100
# A label that began further along an axis would stick out of it.
LAST_TICK = 0.88
_SHADES = 5
_MARK_HEIGHT = 0.25


def drawing(shapes: Iterable[str], width: float) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {HEIGHT}" '
        f'width="400" height="40" preserveAspectRatio="none">{"".join(shapes)}</svg>'
    )


def data_url(drawn: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawn.encode()).decode()}"


def ticks(low: float, high: float, most: int = 5) -> list[float]:
    """Round values between the two."""
    if not high > low:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(m * power for m in (1, 2, 5, 10, 20) if (high - low) / (m * power) <= most)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def axis(low: float, high: float, unit: str = "", most: int = 5) -> list[Tick]:
    places = (((tick - low) / (high - low or 1), tick) for tick in ticks(low, high, most))
    return [(place, f"{tick:,.10g} {unit}".rstrip()) for place, tick in places]


def columns(
    heights: NDArray[np.float64], colour: str, bottom: float = 0, opacity: float = 1
) -> str:
    """Heights and `bottom` are parts of the drawing's height. Equal neighbours are one block."""
    path, x = [], 0
    for height, same in groupby(np.round(np.clip(np.nan_to_num(heights), 0, 1) * HEIGHT).tolist()):
        width = len(list(same))
        if height:
            path.append(f"M{x} {HEIGHT * (1 - bottom):.4g}v-{height:g}h{width}v{height:g}z")
        x += width
    return f'<path fill="{colour}" fill-opacity="{opacity:g}" d="{"".join(path)}"/>' if path else ""


def stack(layers: Iterable[tuple[str, NDArray[np.float64]]]) -> list[str]:
    """Columns of these colours and heights, the first at the bottom."""
    shapes, level = [], np.zeros(1)
    for colour, heights in layers:
        level = level + np.nan_to_num(heights)
        shapes.append(columns(level, colour))
    return shapes[::-1]


def shaded_rows(rows: NDArray[np.float64], colour: str) -> list[str]:
    """Rows of cells, from the top down. The fuller a cell, the darker it is."""
    shades, each = np.round(np.nan_to_num(rows) * _SHADES), 1 / len(rows)
    return [
        columns((row == shade) * each, colour, 1 - number * each, shade / _SHADES)
        for number, row in enumerate(shades, 1)
        for shade in range(1, _SHADES + 1)
    ]


def lane(view: Lane) -> str:
    """Where there are no samples there is no ground, only a thin line."""
    width = view.bands.shape[1] if view.bands is not None else len(view.series[0].values)
    gaps = np.zeros(width, bool) if view.gaps is None else view.gaps
    shapes = [
        columns(np.where(gaps, 0.0, 1.0), GREY, opacity=0.16),
        columns(np.where(gaps, 0.05, 0.0), GREY, 0.5),
    ]
    shapes += stack((series.colour, series.values) for series in view.series)
    if view.bands is not None:
        shapes += shaded_rows(view.bands, SKY)
    if view.marks is not None:
        marks = np.where(view.marks, _MARK_HEIGHT, 0.0)
        shapes.append(columns(marks, VERMILLION, 1 - _MARK_HEIGHT))
    return drawing(shapes, width)


def plot(view: Plot) -> str:
    width = len(view.series[0].values)

    def across(value: float) -> str:
        return f"M0 {HEIGHT * (1 - value / view.y_max):.1f}H{width}"

    shapes = [_stroke(across(tick), GREY, 0.5) for tick in ticks(0, view.y_max, 3)]
    if view.stacked:
        shapes += stack((series.colour, series.values / view.y_max) for series in view.series)
    else:
        shapes += [_stroke(_line(s.values / view.y_max), s.colour, 2) for s in view.series]
    shapes += [_stroke(across(level.value), level.colour, 2, "6 6") for level in view.levels]
    return drawing(shapes, width)


class FactorScale:
    """A logarithmic axis, on which twice as fast is as far from 1 as half as fast."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        rows = [row for row in intervals if row.value > 0]
        values = [1.0, *(row.value for row in rows)]
        # An interval from very few rounds would squeeze all the others, so it may be cut off.
        ends = [end for row in rows for end in (row.low, row.high) if end > 0]
        self._low = max(min([*ends, *values, 0.9]), min(values) / 2) / 1.06
        self._high = min(max([*ends, *values, 1.1]), max(values) * 2) * 1.06

    def axis(self) -> list[Tick]:
        low, high = self._low, self._high
        steps = (1, 2, 5) if high / low < 50 else (1,)
        round_factors = [m * 10.0**power for power in range(-6, 7) for m in steps]
        found = ticks(low, high, 4) if high / low < 4 else round_factors
        return [(self._place(tick), f"{tick:g}x") for tick in found if low <= tick <= high]

    def drawing(self, row: Interval) -> str:
        def at(value: float) -> str:
            return f"{self._place(value):.4f}"

        middle = HEIGHT / 2
        shapes = [_stroke(f"M{at(1)} 0V{HEIGHT}", GREY, 1)]
        if row.low > 0:
            shapes.append(_stroke(f"M{at(row.low)} {middle}H{at(row.high)}", row.colour, 3))
        if row.value > 0:
            shapes.append(_stroke(f"M{at(row.value)} {middle}h.0001", row.colour, 10))
        return drawing(shapes, 1)

    def _place(self, value: float) -> float:
        inside = min(max(value, self._low), self._high)
        return math.log(inside / self._low) / math.log(self._high / self._low)


def _line(heights: NDArray[np.float64]) -> str:
    """A missing value leaves a gap."""
    path, is_drawing = [], False
    for column, y in enumerate((HEIGHT * (1 - heights)).tolist()):
        if not math.isnan(y):
            path.append(f"L{column}.5 {y:.0f}" if is_drawing else f"M{column}.5 {y:.0f}h.01")
        is_drawing = not math.isnan(y)
    return "".join(path)


def _stroke(path: str, colour: str, width_px: float, dashes: str = "none") -> str:
    return (
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width_px}" '
        f'stroke-dasharray="{dashes}" stroke-linecap="round" stroke-linejoin="round" '
        'vector-effect="non-scaling-stroke"/>'
    )
