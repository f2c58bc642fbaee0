"""Records one cell, with a live panel while it trains and a verdict when it ends."""

import sys
import threading
from contextlib import ExitStack
from typing import Any

from IPython.display import DisplayHandle, display

from uplift_nb._api import front_end, process
from uplift_nb._core.targets import Aim
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frontends.live import LiveView
from uplift_nb._frontends.notebook.plain_panel import PlainPanel
from uplift_nb._frontends.status_line import open_status
from uplift_nb._recorder.patching import Function, Patches
from uplift_nb._views import html, text
from uplift_nb._views.report import Report


def bundle(result: Any) -> dict[str, str]:
    page = result._page()
    return {"text/html": html.page(page), "text/plain": text.page(page)}


def _new_panel(*, on_colab: bool) -> Any:
    if not front_end.can_click():
        return PlainPanel()
    try:
        from uplift_nb._frontends.widgets.panel import Panel  # bqplot is slow to import
    except ImportError:
        return PlainPanel()
    if on_colab:
        from google.colab import output

        output.enable_custom_widget_manager()
    return Panel()


class CellWatcher:
    def __init__(self, shell: Any, aim: Aim) -> None:
        self._shell = shell
        self._thread = threading.get_ident()
        self._runs = process.Runs(self._run_began, aim)
        self._view: LiveView | None = None
        self._output: DisplayHandle | None = None
        self._cleared = False
        self._cleanup = ExitStack()
        self._runs.start()

    def aim_at(self, aim: Aim) -> None:
        self._runs.aim = aim

    def finish(self, error: BaseException | None) -> None:
        with self._cleanup:
            self._runs.stop(error)
            if self._view:
                self._view.stop()
            if self._runs.logs:
                self._show_verdict()

    def _run_began(self) -> None:
        # Output from another thread may land in another cell.
        if self._view or threading.get_ident() != self._thread:
            return
        if hasattr(self._shell, "kernel"):
            self._open_panel()
        elif status := open_status(sys.stderr):
            self._view = LiveView(self._runs, status.show)
            self._cleanup.callback(status.close)

    def _open_panel(self) -> None:
        on_colab = "google.colab" in sys.modules
        panel = _new_panel(on_colab=on_colab)
        self._view = LiveView(self._runs, panel.show, from_training=on_colab)
        self._cleanup.callback(panel.close)
        self._view.refresh()
        self._output = display(panel.bundle(), raw=True, display_id=True)
        if isinstance(panel, PlainPanel):
            panel.output = self._output
        patches = Patches()
        self._cleanup.callback(patches.undo)
        patches.wrap(self._shell.display_pub, "clear_output", self._noticed)

    def _noticed(self, clear_output: Function) -> Function:
        """A loss plot that clears the output may take the panel, and the verdict's place, away."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._cleared = True
            return clear_output(*args, **kwargs)

        return wrapper

    def _show_verdict(self) -> None:
        verdict = process.session.faults.guard("the verdict", self._verdict)
        in_place = verdict and self._output and not (self._cleared or front_end.drops_updates())
        if self._output:
            self._output.update(verdict if in_place else {"text/plain": ""}, raw=True)
        if verdict and not in_place:
            display(verdict, raw=True)

    def _verdict(self) -> dict[str, str]:
        return bundle(Report(judge(self._runs.snapshot()), self._runs.aim))
