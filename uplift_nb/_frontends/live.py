"""Repaints a provisional verdict while a run goes on."""

import threading
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, thread_time
from typing import NamedTuple
from weakref import ref

from uplift_nb._api import process
from uplift_nb._core import units
from uplift_nb._core.measurements import Run
from uplift_nb._core.observations import Stall
from uplift_nb._core.summary import known_mean
from uplift_nb._diagnosis import stalls
from uplift_nb._diagnosis.verdict import FEWEST_STEPS, judge
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.ticker import Ticker
from uplift_nb._recorder.watch import SHORTEST_STALL_S
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card, Page

INTERVAL_S, LONGEST_INTERVAL_S = 0.5, 10.0
# Frames may use this part of a core. Sending them costs the kernel's own thread a little more.
BUDGET = 0.004
# While steps keep the pace that a verdict showed, to within this share, the next frame would say
# the same. Its pause is then this many times as long.
SAME_PACE, STEADY_FACTOR = 0.2, 2.0
# A frame with too few steps for a verdict would delay the first with one, so it waits this long.
PATIENCE_S = 2.0

MEASURING = Card("Measuring…", "A verdict needs a few steps after the first, which is warm-up.")


def pause_after(frame_s: float) -> float:
    """How long to wait after a frame that took this much CPU time."""
    return min(max(frame_s / BUDGET, INTERVAL_S), LONGEST_INTERVAL_S)


class _Pace(NamedTuple):
    log: ref[RunLog]
    time: float
    steps: int
    step_s: float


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
        self._due = perf_counter() + INTERVAL_S
        self._steady_until = 0.0
        self._shown: _Pace | None = None  # by the latest frame, if that had a verdict
        self._patient_until = perf_counter() + PATIENCE_S
        self._shows_stall = False
        self._training = process.session.events() if from_training else None
        self._painting = threading.Lock()
        self._is_over = False
        self._ticker = Ticker("refresh", self._tick, INTERVAL_S, faults=process.session.faults)

    def refresh(self) -> None:
        cpu_s = thread_time()
        with self._painting:
            process.session.faults.guard("live view", self._frame)
        now, frame_s = perf_counter(), thread_time() - cpu_s
        self._due = now + pause_after(frame_s)
        self._steady_until = now + pause_after(STEADY_FACTOR * frame_s)

    def stop(self) -> None:
        self._ticker.stop()
        self._is_over = True

    def _tick(self) -> float:
        """Frames can be seconds apart, and a run that stands still does not wait for the next."""
        now = perf_counter()
        if self._due <= now < self._steady_until and self._keeps_pace():
            self._due = min(now + SHORTEST_STALL_S / 2, self._steady_until)
        overdue_s = now - self._due
        if self._training and 0 <= overdue_s < SHORTEST_STALL_S:
            self._training.call_after_step(self._refresh_unless_over)
            return INTERVAL_S
        is_stalled = self._runs.logs[-1].stall is not None
        # A stalled training thread cannot paint, so this one tries in any case.
        if overdue_s >= 0 or (is_stalled and not self._shows_stall):
            self._refresh_unless_over()
        return min(self._due - perf_counter(), SHORTEST_STALL_S / 2)

    def _keeps_pace(self) -> bool:
        process.session.catch_up()
        shown, log = self._shown, self._runs.logs[-1]
        if not (shown and shown.log() is log and log.open):
            return False
        expected = (perf_counter() - shown.time) / shown.step_s
        return abs(log.batches - shown.steps - expected) <= SAME_PACE * expected + 1

    def _refresh_unless_over(self) -> None:
        if not self._is_over:
            self.refresh()

    def _frame(self) -> None:
        log = self._runs.logs[-1]
        is_early = log.open and log.calls <= 2 * FEWEST_STEPS
        if log is self._finished or (
            is_early and not log.stall and perf_counter() < self._patient_until
        ):
            return
        self._finished = None if log.open else log
        run = self._runs.live()
        step_s = known_mean(run.steps.duration_s[~run.steps.warmup])
        pace = _Pace(ref(log), perf_counter(), log.batches, step_s)
        page = Report(judge([run]), self._runs.live_aim())._live_page()
        self._shown = pace if page.tone != "unknown" and pace.step_s > 0 else None
        self._shows_stall = False
        if (stall := log.stall) and stalls.is_stalled(run, stall):
            page, self._shows_stall = _stalled(page, stall, run), True
        elif page.tone == "unknown" and is_early:
            page = replace(page, headline=MEASURING)
        self._paint(page)
