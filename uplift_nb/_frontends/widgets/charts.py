"""The live panel's row of charts: device use, step time and stage latency."""

from typing import Any

import ipywidgets

from uplift_nb._frontends.widgets.figures import BarFigure, PlotFigure
from uplift_nb._frontends.widgets.showing import close_all, view_of
from uplift_nb._views import html
from uplift_nb._views.view import Page, Plot


class ChartRow:
    def __init__(self) -> None:
        self._figures: list[Any] = [
            PlotFigure(stacked=False),
            PlotFigure(stacked=True),
            BarFigure(),
        ]
        layout = {"flex_flow": "row wrap", "max_width": f"{html.MAX_WIDTH_PX}px"}
        self.widget = ipywidgets.HBox(layout=layout)
        self.widget.add_class("uplift-nb-live")

    def show(self, page: Page) -> None:
        """A chart with nothing to say is left out."""
        shown = []
        for figure, chart in zip(self._figures, page.measurements.charts, strict=False):
            if chart.series if isinstance(chart, Plot) else chart.bars:
                figure.show(chart)
                shown.append(figure.widget)
        self.widget.children = shown

    def view(self) -> dict[str, Any]:
        return {**view_of(self.widget), "text/plain": ""}

    def close(self) -> None:
        close_all([self.widget, *(figure.widget for figure in self._figures)])
