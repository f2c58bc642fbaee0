"""Polls each sampler on a thread of its own, so that one that hangs holds up nothing else."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import perf_counter, thread_time
from typing import TypeVar

from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._recorder.devices import DeviceLog, Reading
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.ticker import STOP_TIMEOUT_S, Ticker, slowing

T = TypeVar("T")

FIRST_INTERVAL_S, INTERVAL_S = 0.1, 0.5
# While a sampler is quiet, each pause is longer than the last by this factor, up to this long.
QUIET_GROWTH, QUIET_INTERVAL_S = 3.0, 2.0
HUNG_S = 5.0
# A call that has already taken longer than `STOP_TIMEOUT_S` gets this much more at the end.
LAST_CHANCE_S = 0.1


@dataclass(frozen=True)
class Sampler:
    name: str
    read: Callable[[], list[Reading]]
    budget: float  # the part of a core that it may take; it is polled less often to keep to it
    close: Callable[[], object] = lambda: None
    overdraws: bool = False  # while a run is young, or a short one would have no evidence
    is_quiet: Callable[[], bool] = bool  # whether its latest readings showed nothing of note


# Gives the samplers that work here. It and they note in its argument why a value is missing.
Opener = Callable[[Reasons], list[Sampler]]

# When each call in progress began. A hung one outlives its run, and no later run adds to it.
_calls: dict[str, float] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_calls.clear)


class Sampling:
    def __init__(
        self,
        log: DeviceLog,
        unavailable: Reasons,
        faults: Faults,
        interval_s: float = INTERVAL_S,
    ) -> None:
        self._log = log
        self._unavailable = unavailable
        self._faults = faults
        self._interval_s = interval_s
        self._began = perf_counter()
        self._tickers: dict[str, Ticker] = {}
        self._lock = threading.Lock()
        self._is_over = False

    def open(self, name: str, opener: Opener) -> None:
        """Even starting a driver's library can hang, so that has a thread too."""

        def tick() -> float | None:
            if name in _calls:
                return FIRST_INTERVAL_S
            for sampler in self._call(name, lambda: opener(self._unavailable)) or ():
                self.poll(sampler)
            return None

        self._start(name, tick)

    def poll(self, sampler: Sampler) -> None:
        pace, before = slowing(FIRST_INTERVAL_S, self._interval_s), perf_counter()
        cpu_s: float | None = None  # the first sample also sets things up, and does not count
        pause_s = 0.0

        def tick() -> float | None:
            nonlocal before, cpu_s, pause_s
            readings = self._call(sampler.name, sampler.read)
            now = perf_counter()
            if readings and not self._is_over:
                self._faults.guard(sampler.name, self._log.add, now, now - before, readings)
                before = now
            if sampler.name in self._faults.off:
                return None
            earned_s = (thread_time() - (cpu_s or thread_time())) / sampler.budget
            cpu_s = thread_time()
            is_quiet = sampler.is_quiet()
            # A trend, such as a leak, needs more samples than a mean does.
            longest_s = (now - self._began) / (2 if is_quiet else 4) if sampler.overdraws else inf
            quiet_s = min(QUIET_GROWTH * pause_s, QUIET_INTERVAL_S) * is_quiet
            pause_s = max(pace(), min(earned_s, longest_s), quiet_s)
            return pause_s

        def close() -> None:
            self._faults.guard(sampler.name, sampler.close)

        if not self._start(sampler.name, tick, close):
            close()

    def silent(self, longer_than_s: float = HUNG_S) -> Reasons:
        """A reason for each sampler whose call has not come back."""
        waits = {name: perf_counter() - began for name, began in list(_calls.items())}
        return {
            name: Reason(f"it has not answered for {seconds:,.0f} s", "driver-hangs")
            for name, seconds in waits.items()
            if name in self._tickers and seconds >= longer_than_s
        }

    def stop(self) -> None:
        with self._lock:
            self._is_over = True
        now = perf_counter()
        for ticker in self._tickers.values():
            ticker.stop(0)
        for name, ticker in self._tickers.items():
            deadline = max(_calls.get(name, now) + STOP_TIMEOUT_S, now + LAST_CHANCE_S)
            ticker.stop(max(deadline - perf_counter(), 0))
        self._unavailable.update(self.silent(STOP_TIMEOUT_S))

    def _start(
        self, name: str, tick: Callable[[], float | None], close: Callable[[], None] | None = None
    ) -> bool:
        with self._lock:
            if not self._is_over:
                ticker = Ticker(f"devices {name}", tick, ended=close, faults=self._faults)
                self._tickers[name] = ticker
            return not self._is_over

    def _call(self, name: str, action: Callable[[], T]) -> T | None:
        began = perf_counter()
        if _calls.setdefault(name, began) is not began:
            return None
        try:
            return self._faults.guard(name, action)
        finally:
            _calls.pop(name, None)
