"""Device use and peak memory during one turn of an experiment."""

import ctypes
from contextlib import suppress
from math import inf, nan
from time import perf_counter

import psutil

from uplift_nb._core.hardware import ACCELERATORS, READING_S
from uplift_nb._core.summary import known_mean
from uplift_nb._experiments.arms import Usage
from uplift_nb._recorder.devices import DeviceLog
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.sampling import Sampling
from uplift_nb._recorder.ticker import Ticker
from uplift_nb._samplers import ACCELERATOR_OPENERS
from uplift_nb._samplers.cgroups import Memory
from uplift_nb._samplers.host import Cores

INTERVAL_S, CLOSE_INTERVAL_S = 0.1, 0.005
# A turn is stopped when less than this part of the memory is left.
RESERVE = 0.03


class MachineMeter:
    def __init__(self) -> None:
        self.is_short_of_memory = False
        self._process = psutil.Process()
        self._cores = Cores()
        self._memory = Memory()
        self._accelerators = DeviceLog()
        self._sampling: Sampling | None = None
        self._reserve = min(RESERVE * self._memory.limit_bytes, 1e9, self.free_bytes() / 2)
        self._ticker: Ticker | None = None
        self._peak = self._due = self._began = 0.0

    @property
    def settling_s(self) -> float:
        kinds = {device.kind for device in self._accelerators.series(self._began, inf)}
        return READING_S["gpu"] + 2 * INTERVAL_S if "gpu" in kinds else 0.0

    def free_bytes(self) -> float:
        return self._memory.free_bytes()

    def used_bytes(self) -> float:
        return float(self._process.memory_info().rss)

    def start(self, *, closely: bool) -> None:
        if self._sampling is None:
            self._sampling = Sampling(self._accelerators, {}, Faults(), INTERVAL_S)
            for name, opener in ACCELERATOR_OPENERS.items():
                self._sampling.open(name, opener)
        if closely:
            _return_freed_memory()
        self.is_short_of_memory = False
        self._peak, self._began = 0.0, perf_counter()
        self._due = self._began + INTERVAL_S
        self._cores()
        interval_s = CLOSE_INTERVAL_S if closely else INTERVAL_S

        def tick() -> float:
            self._sample()
            return interval_s

        self._ticker = Ticker("meter", tick, interval_s)

    def stop(self) -> Usage:
        if self._ticker:
            self._ticker.stop()
        self._sample()
        uses = [
            known_mean(device["utilization"][device.time_s >= READING_S[device.kind]])
            for device in self._accelerators.series(self._began, inf)
            if device.kind in ACCELERATORS
        ]
        busiest = max((use for use in uses if use >= 0), default=nan)
        return Usage(busiest, self._cores()[0], self._peak)

    def close(self) -> None:
        if self._sampling:
            self._sampling.stop()

    def _sample(self) -> None:
        self._peak = max(self._peak, self.used_bytes())
        if perf_counter() >= self._due:
            self._due = perf_counter() + INTERVAL_S / 2
            self.is_short_of_memory |= self.free_bytes() < self._reserve


def _return_freed_memory() -> None:
    """glibc keeps freed memory, so that one arm's peak would be counted for the next as well."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
