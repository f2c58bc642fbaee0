"""Records one cell, with a live panel while it trains and a verdict when it ends."""

import sys
import threading
from contextlib import ExitStack
from typing import Any

from uplift_nb._api import front_end, process, public
from uplift_nb._core.targets import Aim
from uplift_nb._frontends.live import LiveView
from uplift_nb._frontends.notebook import verdict
from uplift_nb._frontends.notebook.outputs import BLANK
from uplift_nb._frontends.notebook.panel import Panel
from uplift_nb._frontends.status_line import open_status


class CellWatcher:
    def __init__(self, shell: Any, aim: Aim) -> None:
        self._shell = shell
        self._thread = threading.get_ident()
        self._runs = process.Runs(self._run_began, aim)
        self._has_begun = False
        self._panel: Panel | None = None
        self._live = ExitStack()
        self._runs.start()

    def aim_at(self, aim: Aim) -> None:
        self._runs.aim = aim

    def finish(self, error: BaseException | None) -> None:
        with self._live:
            self._runs.stop(error)
        faults = process.session.faults
        is_shown = self._runs.has_measurements and faults.guard("the verdict", self._show_verdict)
        if self._panel and not is_shown:
            self._panel.head.update(BLANK)

    def _show_verdict(self) -> bool:
        outputs = (self._panel.head, self._panel.foot) if self._panel else ()
        verdict.show(self._runs, public.diagnose(self._runs.recording()), *outputs)
        return True

    def _run_began(self) -> None:
        # Output from another thread may land in another cell.
        if self._has_begun or threading.get_ident() != self._thread:
            return
        self._has_begun = True
        if not hasattr(self._shell, "kernel"):
            if status := open_status(sys.stderr):
                self._live.callback(status.close)
                self._live.callback(LiveView(self._runs, status.show).stop)
        elif not front_end.drops_updates():
            self._panel = panel = Panel(self._shell)
            self._live.callback(panel.close)
            view = LiveView(self._runs, panel.show, from_training=front_end.on_colab())
            self._live.callback(view.stop)
