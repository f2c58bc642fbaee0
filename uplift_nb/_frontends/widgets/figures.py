"""One small bqplot figure for each kind of live chart. Each sends only what has changed."""

from itertools import zip_longest
from typing import Any

import bqplot
import ipywidgets
import numpy as np

from uplift_nb._views import html
from uplift_nb._views.charts import MOST_POINTS
from uplift_nb._views.svg import ticks
from uplift_nb._views.view import BarChart, Plot

_HEIGHT = "82px"
_TICKS = {"font-size": "11px"}
# A figure has fewer pixels than this, so finer changes are not worth a message.
_RESOLUTION = 200
# A scale that moved with every frame would be hard to read. It stays while the data fill this much.
_FULL_ENOUGH, _HEADROOM = 0.6, 1.15


class _Figure:
    """A caption above a figure. In a row of them, it moves to the next line when space is short."""

    def __init__(self, mark: Any, axes: list[Any], left_px: int, bottom_px: int) -> None:
        self._mark = mark
        self._value_axis = axes[0]
        self._caption = ipywidgets.HTML(layout={"margin": "0"})
        self._figure = bqplot.Figure(
            marks=[mark],
            axes=axes,
            padding_y=0,
            background_style={"fill": "none"},
            fig_margin={"top": 6, "right": 16, "bottom": bottom_px, "left": left_px},
            layout={"width": "auto", "height": _HEIGHT, "min_width": "0", "margin": "0"},
        )
        if self._figure.has_trait("display_toolbar"):
            self._figure.display_toolbar = False
        layout = {"flex": "1 1 210px", "overflow": "hidden"}
        self.widget = ipywidgets.VBox([self._caption, self._figure], layout=layout)

    def _draw(self, chart: Plot | BarChart, values: Any, top: float, **traits: Any) -> None:
        self._caption.value = html.caption(chart)
        scale = self._value_axis.scale
        if scale.max is None or not _FULL_ENOUGH * scale.max <= top <= scale.max:
            scale.max = top * _HEADROOM
            self._value_axis.tick_values = ticks(0, scale.max, 3)
        pixel = scale.max / _RESOLUTION
        _update(self._mark, y=(np.round(values / pixel) * pixel).astype(np.float32), **traits)


def _update(mark: Any, **traits: Any) -> None:
    """In one message. bqplot would send an array even if it were the same as before."""
    with mark.hold_sync():
        for name, value in traits.items():
            old, new = np.asarray(getattr(mark, name)), np.asarray(value)
            is_numeric = old.dtype.kind == new.dtype.kind == "f"
            if not np.array_equal(old, new, equal_nan=is_numeric):
                setattr(mark, name, value)


def _axis(scale: Any, **options: Any) -> Any:
    if options.get("side") == "left" and "orientation" in bqplot.Axis.class_trait_names():
        options["orientation"] = "vertical"  # before bqplot 0.13, the side does not imply it
    return bqplot.Axis(scale=scale, tick_style=_TICKS, **options)


class PlotFigure(_Figure):
    def __init__(self, *, stacked: bool) -> None:
        columns = bqplot.LinearScale(min=-0.5, max=MOST_POINTS - 0.5, allow_padding=False)
        scales = {"x": columns, "y": bqplot.LinearScale(min=0)}
        mark = (
            bqplot.Bars(scales=scales, padding=0, stroke=None, color_mode="element")
            if stacked
            else bqplot.Lines(scales=scales)
        )
        super().__init__(mark, [_axis(scales["y"], side="left", tick_format=",~f")], 40, 6)
        self._levels: list[Any] = []

    def show(self, plot: Plot) -> None:
        values = np.array([series.values for series in plot.series])
        values = np.fmax(values, 0) if plot.stacked else values
        colours = [series.colour for series in plot.series]
        self._draw(plot, values.squeeze(), plot.y_max, x=np.arange(MOST_POINTS), colors=colours)
        while len(self._levels) < len(plot.levels):
            self._levels.append(bqplot.Lines(scales=self._mark.scales, line_style="dashed"))
            self._figure.marks = [self._mark, *self._levels]
        for line, level in zip_longest(self._levels, plot.levels):
            line.visible = level is not None
            if level:
                _update(line, colors=[level.colour], x=[0, MOST_POINTS - 1], y=[level.value] * 2)


class BarFigure(_Figure):
    def __init__(self) -> None:
        names, values = bqplot.OrdinalScale(reverse=True), bqplot.LinearScale(min=0)
        mark = bqplot.Bars(scales={"x": names, "y": values}, orientation="horizontal", padding=0.3)
        axes = [_axis(values, tick_format=".3~r"), _axis(names, side="left", grid_lines="none")]
        super().__init__(mark, axes, 132, 22)

    def show(self, chart: BarChart) -> None:
        values = np.array([bar.value for bar in chart.bars])
        labels, colours = [bar.label for bar in chart.bars], [bar.colour for bar in chart.bars]
        self._draw(chart, values, max(float(values.max()), 1e-6), x=labels, colors=colours)
