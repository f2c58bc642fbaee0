"""The buttons under a verdict."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from uplift_nb._frontends.widgets.showing import close_all
from uplift_nb._views.html import MAX_WIDTH_PX


class ActionBox:
    """A row of buttons, and under it what the latest click has to show."""

    def __init__(self, actions: Mapping[str, Callable[[], None]]) -> None:
        self._buttons = {}
        for label, action in actions.items():
            button = ipywidgets.Button(description=label, layout={"width": "auto"})
            button.on_click(lambda _, action=action: action())
            self._buttons[label] = button
        self._row = ipywidgets.HBox([*self._buttons.values()], layout={"flex_flow": "row wrap"})
        self._answer = ipywidgets.HTML(layout={"display": "none"})
        self.widget = ipywidgets.VBox(
            [self._row, self._answer], layout={"max_width": f"{MAX_WIDTH_PX}px"}
        )
        self.widget.add_class("uplift-nb-actions")

    def show(self, html: str, *, is_busy: bool = False) -> None:
        self._answer.value, self._answer.layout.display = html, None
        for button in self._buttons.values():
            button.disabled = is_busy

    def give_way_to(self, widget: Any) -> None:
        self.widget.children = [widget]
        close_all([self._row, self._answer])

    def close(self) -> None:
        close_all(self.widget)
