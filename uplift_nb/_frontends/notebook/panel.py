"""The live panel: a headline in plain HTML, and under it a row of charts where widgets work.

They are two outputs, so that a notebook that is saved meanwhile keeps the headline.
"""

import sys
import threading
from collections.abc import Mapping
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING, Any

from uplift_nb._api import front_end, process
from uplift_nb._frontends.live import MEASURING
from uplift_nb._frontends.notebook.outputs import BLANK, Bundle, Output
from uplift_nb._recorder.patching import Function, Patches
from uplift_nb._views import html, text
from uplift_nb._views.view import Measurements, Page

if TYPE_CHECKING:
    from uplift_nb._frontends.widgets.charts import ChartRow

# A browser cannot build the charts anew for a callback that clears the output more often than this.
SHORTEST_LIFE_S = 1.0


class Panel:
    def __init__(self, shell: Any) -> None:
        self._charts = _open_charts()
        self.head = Output(_headline(Page("unknown", MEASURING, (), Measurements())))
        self.foot = Output(self._charts_view()) if front_end.can_click() else None
        self._lock = threading.RLock()
        self._is_shown, self._cleared_at = False, -inf
        self._patches = Patches()
        self._display()
        self._patches.wrap(shell.display_pub, "clear_output", self._outliving)
        self._publisher = shell.display_pub

    def show(self, page: Page) -> None:
        with self._lock:
            self._display()
            self.head.update(_headline(page))
            if self._charts and self.foot and perf_counter() - self._cleared_at > SHORTEST_LIFE_S:
                self._charts.show(page)
                self.foot.update(self._charts_view())

    def close(self) -> None:
        """Leaves both outputs in the cell, empty but for the last headline."""
        self._patches.undo()
        if self.foot:
            self.foot.update(BLANK)
        self._display()
        if self._charts:
            self._charts.close()

    def _charts_view(self) -> Bundle:
        return self._charts.view() if self._charts else BLANK

    def _display(self) -> None:
        with self._lock:
            if not self._is_shown:
                self._is_shown = True
                for output in filter(None, (self.head, self.foot)):
                    output.display()

    def _outliving(self, clear_output: Function) -> Function:
        """A callback that plots the loss clears the cell's output, and the panel with it."""

        def wrapper(wait: bool = False) -> None:
            with self._lock:
                clear_output(wait=wait)
                process.session.faults.guard("live view", self._note_cleared, wait)

        return wrapper

    def _note_cleared(self, wait: bool) -> None:
        if _is_captured():
            return
        before, self._cleared_at, self._is_shown = self._cleared_at, perf_counter(), False
        if self.foot and self._cleared_at - before < SHORTEST_LIFE_S:
            self.foot.content = BLANK
        if before == -inf:
            self._patches.wrap(self._publisher, "publish", self._going_first)
            self._patches.wrap(sys.stdout, "write", self._going_first)
        # With `wait`, the old output stays until there is a new one, so that it does not flicker.
        if not wait:
            self._display()

    def _going_first(self, put_out: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._is_shown:
                process.session.faults.guard("live view", self._display)
            return put_out(*args, **kwargs)

        return wrapper


def _headline(page: Page) -> Bundle:
    return {"text/html": html.headline(page), "text/plain": text.status(page)}


def _open_charts() -> "ChartRow | None":
    if not front_end.can_click():
        return None
    try:
        from uplift_nb._frontends.widgets.charts import ChartRow  # bqplot is slow to import
    except ImportError:
        return None
    if front_end.on_colab():
        from google.colab import output

        output.enable_custom_widget_manager()
    return ChartRow()


def _is_captured() -> bool:
    """Inside `with` an Output widget, `clear_output` empties only that widget."""
    module: Any = sys.modules.get("ipywidgets.widgets.widget")
    # Before ipywidgets 8, the class held them.
    widgets = module and (vars(module).get("_instances") or vars(module.Widget).get("widgets"))
    return isinstance(widgets, Mapping) and any(
        getattr(w, "msg_id", "") for w in [*widgets.values()]
    )
