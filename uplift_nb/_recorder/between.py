"""Samples what a thread does from the end of one run until the next begins."""

import threading
from collections.abc import Callable
from time import perf_counter

from uplift_nb._core.source import read_stack
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.stacks import Profiler
from uplift_nb._recorder.ticker import Ticker, slowing

INTERVALS_S = (0.02, 0.2)  # after the first run, and much later


class BetweenRuns:
    """Make it on the thread that it samples. One ticker serves every gap of a recording."""

    def __init__(self, faults: Faults, is_training: Callable[[], bool]) -> None:
        self.profiler: Profiler | None = None  # of the gap in progress
        self._faults = faults
        self._is_training = is_training
        self._thread = threading.get_ident()
        self._ticker: Ticker | None = None

    def begin(self) -> None:
        self.profiler = Profiler()
        self._ticker = self._ticker or Ticker("between", self._make_tick(), faults=self._faults)

    def end(self) -> Profiler | None:
        profiler, self.profiler = self.profiler, None
        return profiler

    def stop(self) -> None:
        ticker, self._ticker, self.profiler = self._ticker, None, None
        if ticker:
            ticker.stop()

    def _make_tick(self) -> Callable[[], float]:
        pace, due = slowing(*INTERVALS_S), perf_counter()

        def tick() -> float:
            nonlocal due
            profiler, late_s = self.profiler, max(perf_counter() - due, 0.0)
            if profiler and not self._is_training():
                stack = read_stack(self._thread)
                self._faults.guard("stack sampling", profiler.sample, [stack], late_s)
            due = perf_counter() + (pause_s := pace())
            return pause_s

        return tick
