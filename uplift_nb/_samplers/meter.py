"""Device use and peak memory during one turn of an experiment."""

import ctypes
from contextlib import suppress
from math import nan
from time import perf_counter

import numpy as np
import psutil

from uplift_nb._core.summary import known_mean
from uplift_nb._experiments.arms import Usage
from uplift_nb._recorder.devices import Sampler
from uplift_nb._recorder.ticker import Ticker
from uplift_nb._samplers import open_samplers
from uplift_nb._samplers.host import HostSampler, free_memory_bytes, memory_limit_bytes

INTERVAL_S, CLOSE_INTERVAL_S = 0.1, 0.005
# A turn is stopped when less than this part of the memory is left.
RESERVE = 0.03


class MachineMeter:
    def __init__(self) -> None:
        self.is_short_of_memory = False
        self._process = psutil.Process()
        self._host = HostSampler()
        self._gpu: Sampler | None = open_samplers({}).get("gpu")
        self._reserve = min(RESERVE * memory_limit_bytes(), 1e9, self.free_bytes() / 2)
        self._ticker: Ticker | None = None
        self._peak = self._due = 0.0
        self._busy: dict[str, list[float]] = {}

    def free_bytes(self) -> float:
        return free_memory_bytes()

    def used_bytes(self) -> float:
        return float(self._process.memory_info().rss)

    def start(self, *, closely: bool) -> None:
        if closely:
            _return_freed_memory()
        self.is_short_of_memory = False
        self._peak, self._busy = 0.0, {}
        self._due = perf_counter() + INTERVAL_S
        self._host()
        interval_s = CLOSE_INTERVAL_S if closely else INTERVAL_S

        def tick() -> float:
            self._sample()
            return interval_s

        self._ticker = Ticker("meter", tick, interval_s)

    def stop(self) -> Usage:
        if self._ticker:
            self._ticker.stop()
        self._sample()
        gpus = [known_mean(np.array(samples)) for samples in self._busy.values()]
        gpu = max((use for use in gpus if use >= 0), default=nan)
        return Usage(gpu, self._host()[0].utilization, self._peak)

    def _sample(self) -> None:
        self._peak = max(self._peak, self.used_bytes())
        if perf_counter() < self._due:
            return
        self._due = perf_counter() + INTERVAL_S / 2
        self.is_short_of_memory |= self.free_bytes() < self._reserve
        try:
            for reading in self._gpu() if self._gpu else ():
                self._busy.setdefault(reading.name, []).append(reading.utilization)
        except Exception:
            self._gpu = None  # its use is then missing from the result


def _return_freed_memory() -> None:
    """glibc keeps freed memory, so that one arm's peak would be counted for the next as well."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
