"""Decides which of many like calls are traced, and whether those stand for the rest."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from math import inf
from statistics import median
from time import perf_counter
from typing import TypeVar

from uplift_nb._recorder.tracing import Timings, Trace, may_trace

T = TypeVar("T")

# Each round of tracing is due once the calls have computed for the first time, and may add the
# second to it.
ROUNDS_S = ((0.2, 0.06), (0.8, 0.12), (3.2, 0.25))
FAILURE_S = 0.02  # what a trace that is of no use takes from its round, at least
# It takes this many calls to know a usual one. One that is this many times longer is not usual.
FEWEST_CALLS, UNUSUAL_FACTOR = 5, 4.0
# Enough calls are traced to stand for this much time, within these bounds.
ENOUGH_S, FEWEST_TRACED, MOST_TRACED = 0.01, 3, 8
# A usual call's computing has to explain this share of the time. Samples are right about code that
# sleeps, and they alone find the odd long call.
EXPLAINED = 0.5


def share_out(usual: Mapping[T, float], calls: float, busy_s: float) -> dict[T, float]:
    """`busy_s` as a usual call spends its time. Empty if that many of them do not explain it."""
    usual_s = sum(usual.values())
    if not usual_s * calls >= EXPLAINED * busy_s > 0:
        return {}
    return {key: seconds * busy_s / usual_s for key, seconds in usual.items()}


class LineTimer:
    """Tell it of every call, on the thread that makes it."""

    def __init__(self, counts: Callable[[], bool] | None = None, *, is_due: bool = False) -> None:
        """Time is left out while `counts` says no. `is_due` begins the first round at once."""
        self._counts = counts
        self.usual: Timings = {}  # of one call. It is replaced, never changed
        self._calls, self._cpu_s = 0, ROUNDS_S[0][0] * is_due
        self._busy_s = self._ended_at = 0.0  # calls on several threads count once in that
        self._recent = deque[float](maxlen=63)  # CPU seconds
        self._rounds = iter(ROUNDS_S)
        self._due_s, self._left_s = next(self._rounds)
        self._trace: Trace | None = None
        self._traced_calls = 0
        self._lock = threading.Lock()

    @property
    def is_done(self) -> bool:
        return self._due_s == inf

    def begin(self) -> None:
        if self._cpu_s < self._due_s or self._calls < FEWEST_CALLS:
            return
        with self._lock:
            if self._trace:
                return
            usual_s = median(self._recent.copy())
            if not (may_trace() and usual_s * self._calls >= EXPLAINED * self._busy_s > 0):
                self._end_round()
                return
            self._trace = Trace(usual_s + self._left_s, self._counts)
        self._trace.start()

    def end(self, wall_s: float, cpu_s: float) -> None:
        now, trace = perf_counter(), self._trace
        if trace and trace.thread == threading.get_ident():
            usual_s = median(self._recent.copy())
            is_kept = self._add(trace.stop(usual_s), usual_s)
            added_s = max(cpu_s - usual_s, 0.0) + perf_counter() - now
            self._left_s -= added_s if is_kept else max(added_s, FAILURE_S)
            is_enough = self._traced_calls * usual_s >= ENOUGH_S
            if self._traced_calls >= (FEWEST_TRACED if is_enough else MOST_TRACED):
                self._due_s = inf
            elif self._left_s <= added_s:
                self._end_round()
            self._trace = None
        else:
            self._calls += 1
            self._cpu_s += cpu_s
            self._busy_s += min(wall_s, now - self._ended_at)
            self._recent.append(cpu_s)
        self._ended_at = now

    def cancel(self) -> None:
        """In place of `end`, for a call that loaded nothing."""
        if (trace := self._trace) and trace.thread == threading.get_ident():
            trace.stop(0.0)
            self._trace = None

    def read(self) -> Timings:
        """For all calls so far."""
        return share_out(self.usual, self._calls, self._busy_s)

    def _add(self, timings: Timings, usual_s: float) -> bool:
        """Each call counts the same, so that none can outweigh the rest."""
        total_s = sum(timings.values())
        if not 0 < total_s < UNUSUAL_FACTOR * usual_s:
            return False
        self._traced_calls += 1
        weight = 1 / self._traced_calls
        mean = {stack: (1 - weight) * seconds for stack, seconds in self.usual.items()}
        for stack, seconds in timings.items():
            mean[stack] = mean.get(stack, 0.0) + weight * seconds * usual_s / total_s
        self.usual = mean
        return True

    def _end_round(self) -> None:
        self._due_s, self._left_s = next(self._rounds, (inf, 0.0))
