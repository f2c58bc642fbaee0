"""Repaints a provisional verdict while a run goes on."""

import threading
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, thread_time

from uplift_nb._api import process
from uplift_nb._core import units
from uplift_nb._core.measurements import Run
from uplift_nb._core.observations import Stall
from uplift_nb._diagnosis import stalls
from uplift_nb._diagnosis.verdict import FEWEST_STEPS, judge
from uplift_nb._recorder.active import SHORTEST_STALL_S
from uplift_nb._recorder.ticker import Ticker
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card, Page

INTERVAL_S, LONGEST_INTERVAL_S = 0.5, 5.0
# Steps that come this quickly stand still while a frame has the GIL. Slower ones hide most of it.
QUICK_STEP_S = 0.01
# Frames may cost training this part of its time.
BUDGET = 0.003
# While they overdraw that, a pause lasts this many times as long as the run has.
AGE_FACTOR = 3


def pause_after(frame_s: float, step_s: float, age_s: float) -> float:
    """How long to wait after a frame that took this much CPU time.

    A young run is being looked at, so it may overdraw the budget.
    """
    pause_s = min(frame_s / BUDGET, AGE_FACTOR * age_s) * min(1.0, QUICK_STEP_S / step_s)
    return min(max(pause_s, INTERVAL_S), LONGEST_INTERVAL_S)


def _stalled(page: Page, stall: Stall, run: Run) -> Page:
    summary = stalls.describe(run, stall, "has been")
    seconds = units.duration(stall.seconds)
    # Validation may be compiling, and a custom loop gives no sign that it is over.
    if stall.activity == "validation" or (run.kind == "loop" and stall.activity == "host"):
        return replace(page, tone="unknown", headline=Card(f"No step for {seconds}", summary))
    return replace(page, tone="problem", headline=Card(f"Stalled: no step for {seconds}", summary))


class LiveView:
    def __init__(
        self, runs: process.Runs, paint: Callable[[Page], None], *, from_training: bool = False
    ) -> None:
        """`from_training` paints on the training thread, for front ends that ignore any other."""
        self._runs = runs
        self._paint = paint
        self._finished: object = None  # the run whose last frame has been painted
        self._began = perf_counter()
        self._seen = (perf_counter(), 0)  # the time and the number of calls at the latest frame
        self._due = perf_counter() + INTERVAL_S
        self._calls_at_tick = 0
        self._training = process.session.events() if from_training else None
        self._painting = threading.Lock()
        self._is_over = False
        self._ticker = Ticker("refresh", self._tick, INTERVAL_S, faults=process.session.faults)

    def refresh(self) -> float:
        """Returns the seconds until the next frame is due."""
        cpu_s = thread_time()
        with self._painting:
            process.session.faults.guard("live view", self._frame)
        (then, before), self._seen = self._seen, (perf_counter(), self._runs.logs[-1].calls)
        calls = self._seen[1] - before
        if calls <= 0:
            return INTERVAL_S
        return pause_after(
            thread_time() - cpu_s, (self._seen[0] - then) / calls, self._seen[0] - self._began
        )

    def stop(self) -> None:
        self._ticker.stop()
        self._is_over = True

    def _tick(self) -> float:
        """Frames can be seconds apart, and a run that stands still does not wait for the next."""
        before, self._calls_at_tick = self._calls_at_tick, self._runs.logs[-1].calls
        overdue_s = perf_counter() - self._due
        if self._training and 0 <= overdue_s < SHORTEST_STALL_S:
            self._training.call_after_step(self._refresh_now)
            return INTERVAL_S
        # A stalled training thread cannot paint, so this one tries in any case.
        if overdue_s >= 0 or (self._calls_at_tick == before and not self._training):
            self._refresh_now()
        return min(self._due - perf_counter(), SHORTEST_STALL_S / 2)

    def _refresh_now(self) -> None:
        if not self._is_over:
            self._due = self.refresh() + perf_counter()

    def _frame(self) -> None:
        log = self._runs.logs[-1]
        if log is not self._finished:
            self._finished = None if log.open else log
            run = self._runs.live()
            page = Report(judge([run]), self._runs.live_aim())._page()
            if (stall := log.stall) and stalls.is_stalled(run, stall):
                page = _stalled(page, stall, run)
            elif page.tone == "unknown" and log.open and log.calls <= 2 * FEWEST_STEPS:
                page = replace(page, headline=replace(page.headline, title="Measuring…"))
            self._paint(page)
