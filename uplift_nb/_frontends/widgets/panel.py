"""The live panel: a headline, four charts, the timeline and the stage table."""

from typing import Any

import ipywidgets

from uplift_nb._frontends.widgets.figures import BarFigure, PlotFigure
from uplift_nb._frontends.widgets.showing import close_all, view_of
from uplift_nb._views import html
from uplift_nb._views.view import Page


class Panel:
    def __init__(self) -> None:
        self._headline = ipywidgets.HTML(layout={"margin": "0"})
        self._details = ipywidgets.HTML(layout={"margin": "0"})
        self._figures: list[Any] = [
            PlotFigure(stacked=False),
            PlotFigure(stacked=True),
            BarFigure(),
            PlotFigure(stacked=False),
        ]
        grid = ipywidgets.HBox([f.widget for f in self._figures], layout={"flex_flow": "row wrap"})
        self.widget = ipywidgets.VBox(
            [self._headline, grid, self._details], layout={"max_width": f"{html.MAX_WIDTH_PX}px"}
        )
        self.widget.add_class("uplift-nb-live")

    def show(self, page: Page) -> None:
        self._headline.value = html.headline(page)
        for figure, chart in zip(self._figures, page.measurements.charts, strict=True):
            figure.show(chart)
        self._details.value = html.timeline(page.measurements) + html.details(page.measurements)

    def bundle(self) -> dict[str, Any]:
        """What to display. The text stands in wherever the widget cannot be drawn."""
        text = "uplift_nb is watching this cell. Its verdict follows when the cell ends."
        return {**view_of(self.widget), "text/plain": text}

    def close(self) -> None:
        close_all(self.widget)
