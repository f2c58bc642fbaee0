"""One live bqplot figure for each kind of chart."""

from itertools import zip_longest
from typing import Any

import bqplot
import ipywidgets
import numpy as np

from uplift_nb._views import html
from uplift_nb._views.svg import ticks
from uplift_nb._views.view import BarChart, Plot

_HEIGHT = "150px"
_TICKS = {"font-size": 11}
_LABEL_COLOUR = "#858585"  # bqplot's own is orange on a dark page, which here means input wait


class _Figure:
    """A caption above a figure, which is hidden while there is nothing to draw."""

    def __init__(self, mark: Any, axes: list[Any], left_px: int) -> None:
        self._mark = mark
        self._x_axis, self._y_axis = axes
        self._caption = ipywidgets.HTML(layout={"margin": "0"})
        self._figure = bqplot.Figure(
            marks=[mark],
            axes=axes,
            padding_y=0,
            background_style={"fill": "none"},
            fig_margin={"top": 6, "right": 16, "bottom": 38, "left": left_px},
            layout={"width": "auto", "height": _HEIGHT, "min_width": "0", "margin": "0"},
        )
        if self._figure.has_trait("display_toolbar"):
            self._figure.display_toolbar = False
        layout = {"width": "50%", "overflow": "hidden"}
        self.widget = ipywidgets.VBox([self._caption, self._figure], layout=layout)

    def _describe(self, chart: Plot | BarChart, *, has_data: bool) -> None:
        self._caption.value = html.caption(chart)
        self._figure.layout.visibility = "visible" if has_data else "hidden"
        for part in (self._x_axis, self._y_axis, self._mark):
            part.visible = has_data  # they do not inherit it
        self._x_axis.label = chart.x_label

    @staticmethod
    def _set_ticks(axis: Any, values: list[float]) -> None:
        if axis.tick_values is None or list(axis.tick_values) != values:
            axis.tick_values = values


def _axis(scale: Any, **options: Any) -> Any:
    if options.get("side") == "left" and "orientation" in bqplot.Axis.class_trait_names():
        options["orientation"] = "vertical"  # before bqplot 0.13, the side does not imply it
    return bqplot.Axis(scale=scale, tick_style=_TICKS, label_color=_LABEL_COLOUR, **options)


class PlotFigure(_Figure):
    def __init__(self, *, stacked: bool) -> None:
        self._x = bqplot.LinearScale(allow_padding=False)  # bqplot's own padding goes stale
        self._y = bqplot.LinearScale(min=0, max=1)
        scales = {"x": self._x, "y": self._y}
        mark = (
            bqplot.Bars(scales=scales, padding=0, stroke=None)
            if stacked
            else bqplot.Lines(scales=scales)
        )
        axes = [
            _axis(self._x, grid_lines="none", label_offset="30px", tick_format=",~f"),
            _axis(self._y, side="left", label_offset="42px", tick_format=",~f"),
        ]
        super().__init__(mark, axes, left_px=58)
        self._levels: list[Any] = []

    def show(self, plot: Plot) -> None:
        has_data = len(plot.x) > 1  # bqplot drops an array's dimension of length one
        self._describe(plot, has_data=has_data)
        if not has_data:
            return
        self._y_axis.label = plot.y_label
        # A scale that moved with every frame would make the chart hard to read.
        if not 0.7 * self._y.max <= plot.y_max <= self._y.max:
            self._y.max = plot.y_max * (1 if plot.y_label.startswith("%") else 1.15)
        self._set_ticks(self._y_axis, ticks(0, self._y.max, 4))
        margin = (plot.x[1] - plot.x[0]) / 2 if plot.stacked else 0
        with self._x.hold_sync():
            self._x.min, self._x.max = float(plot.x[0] - margin), float(plot.x[-1] + margin)
        marks = ticks(plot.x[0], plot.x[-1])
        self._set_ticks(self._x_axis, [t for t in marks if t == int(t) or not plot.stacked])
        values = np.array([series.values for series in plot.series])
        with self._mark.hold_sync():
            self._mark.colors = [series.colour for series in plot.series]
            if plot.stacked:
                self._mark.color_mode = "element"  # one colour for each series
            self._mark.x = plot.x
            self._mark.y = np.nan_to_num(values) if plot.stacked else values
        self._show_levels(plot)

    def _show_levels(self, plot: Plot) -> None:
        while len(self._levels) < len(plot.levels):
            line = bqplot.Lines(scales=self._mark.scales, line_style="dashed")
            self._levels.append(line)
            self._figure.marks = [*self._figure.marks, line]
        for line, level in zip_longest(self._levels, plot.levels):
            with line.hold_sync():
                line.visible = level is not None
                if level:
                    line.colors = [level.colour]
                    line.x, line.y = [self._x.min, self._x.max], [level.value] * 2


class BarFigure(_Figure):
    def __init__(self) -> None:
        names, values = bqplot.OrdinalScale(reverse=True), bqplot.LinearScale(min=0)
        mark = bqplot.Bars(scales={"x": names, "y": values}, orientation="horizontal", padding=0.3)
        axes = [
            _axis(values, num_ticks=3, label_offset="30px", tick_format=".3~r"),
            _axis(names, side="left", grid_lines="none"),
        ]
        super().__init__(mark, axes, left_px=160)

    def show(self, chart: BarChart) -> None:
        self._describe(chart, has_data=bool(chart.bars))
        if not chart.bars:
            return
        values = np.nan_to_num([bar.value for bar in chart.bars])
        self._set_ticks(self._x_axis, ticks(0, float(values.max()), 3))
        labels = [bar.label + ("" if bar.value >= 0 else " (n/a)") for bar in chart.bars]
        with self._mark.hold_sync():
            self._mark.colors = [bar.colour for bar in chart.bars]
            self._mark.x = labels
            self._mark.y = values
