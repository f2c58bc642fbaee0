"""Times the lines that run between steps, or inside them, by tracing a few whole steps."""

from collections.abc import Callable
from time import thread_time

import numpy as np

from uplift_nb._recorder.line_timer import LineTimer
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.tracing import Timings, may_trace

# A gap between steps is traced from this length and this share of a step on.
SHORTEST_GAP_S, SMALLEST_SHARE = 2.5e-4, 0.1
# And again, whenever it has grown by this factor.
GAP_GROWTH = 2.0
# A usual gap is read from this many steps, and must have cost this much by then.
FEWEST_STEPS, LATEST_STEPS, LEAST_LOSS_S = 8, 32, 0.15


class GapTimer:
    def __init__(self, log: RunLog, is_between_steps: Callable[[], bool] | None) -> None:
        self.is_on = False
        self._log = log
        self._is_between_steps = is_between_steps
        self._lines = self._between = LineTimer()  # the first is the one at work
        self.inside: LineTimer | None = None
        self._began_s: float | None = None  # the step at hand, by its thread's CPU clock
        self._traced_gap_s = 0.0
        self._checked_at = 0  # a number of steps

    @property
    def usual(self) -> Timings:
        """Of one step. It is replaced, never changed."""
        return self._between.usual

    def start_if_needed(self) -> None:
        """Any thread may call it. While it is on, the training thread calls `end_step`."""
        if self.is_on or self._log.calls < self._checked_at + FEWEST_STEPS:
            return
        self._checked_at = calls = self._log.calls
        _, rows, _ = self._log.rows(LATEST_STEPS)
        step_s = np.diff(rows.start)
        gap_s = float(np.median(step_s - (rows.work_s + np.nan_to_num(rows.fetch_s))[:-1]))
        shortest_s = max(SHORTEST_GAP_S, LEAST_LOSS_S / calls, GAP_GROWTH * self._traced_gap_s)
        if gap_s > shortest_s and gap_s > SMALLEST_SHARE * np.median(step_s):
            self._between, self._traced_gap_s = self._start(self._is_between_steps), gap_s

    def start_inside(self, is_in_step: Callable[[], bool]) -> None:
        """Once in a run."""
        if not (self.is_on or self.inside):
            self.inside = self._start(is_in_step)

    def _start(self, counts: Callable[[], bool] | None) -> LineTimer:
        self._lines = LineTimer(counts, is_due=True)
        self._began_s, self.is_on = None, True
        return self._lines

    def end_step(self) -> None:
        goes_on = False
        try:
            if self._began_s is not None:
                cpu_s = thread_time() - self._began_s
                self._lines.end(cpu_s, cpu_s)
            if not self._lines.is_done and may_trace():
                self._began_s = thread_time()
                self._lines.begin()
                goes_on = True
        finally:
            self.is_on = goes_on  # last, since another thread may start anew once it is off

    def stop(self) -> None:
        self.is_on = False
        self._lines.cancel()
