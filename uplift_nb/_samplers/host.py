"""The cores against their quota, memory against its limit, and this process's part of both."""

import os
from time import process_time
from typing import Any

import psutil

from uplift_nb._core.reasons import Reasons
from uplift_nb._core.summary import ratio
from uplift_nb._recorder.devices import Reading
from uplift_nb._samplers import cgroups
from uplift_nb._samplers.counters import NOTABLE_BYTES_PER_S, Rates, why_unread

# So many cores, busy with work that is not this process's, may be in its way.
CROWDED_CORES = 0.3


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def busy_and_total_s(times: Any) -> tuple[float, float]:
    # Linux counts guest time a second time under `user` and `nice`.
    total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)
    return total - times.idle - getattr(times, "iowait", 0), total


def _rise(before: tuple[float, float], now: tuple[float, float]) -> tuple[float, float]:
    """Rounding, and an `iowait` that runs backwards, could make a core more than fully busy."""
    total = max(now[1] - before[1], 0)
    return min(max(now[0] - before[0], 0), total), total


def traffic_of(process: psutil.Process) -> dict[str, float]:
    """What has reached storage, and not what came from cached files."""
    counts = process.io_counters()
    return {"read_bytes_per_s": counts.read_bytes, "write_bytes_per_s": counts.write_bytes}


class Cores:
    """Keeps its own counters: `psutil.cpu_percent` has state that the user's code shares."""

    def __init__(self) -> None:
        self.usable = usable_cores()
        self._before: dict[int, tuple[float, float]] = {}

    def __call__(self) -> tuple[float, dict[int, float]]:
        """How busy they were since the last call: together, and each."""
        times = enumerate(psutil.cpu_times(percpu=True))
        now = {core: busy_and_total_s(each) for core, each in times if core in self.usable}
        before, self._before = self._before or now, now
        rises = {core: _rise(before[core], now[core]) for core in now if core in before}
        together = ratio(*(sum(rise[part] for rise in rises.values()) for part in (0, 1)))
        return together, {core: ratio(*rise) for core, rise in rises.items()}


class HostSampler:
    def __init__(self, unavailable: Reasons) -> None:
        self._unavailable = unavailable
        self._process = psutil.Process()
        self._cores = Cores()
        self._quota = cgroups.cpu_quota()
        self._memory = cgroups.Memory()
        self._time, self._traffic = Rates(), Rates()
        self._is_quiet = False

    def is_quiet(self) -> bool:
        return self._is_quiet

    def __call__(self) -> list[Reading]:
        together, each = self._cores()
        info, limit = self._process.memory_info(), self._memory.limit_bytes
        rates = self._time({"cores": process_time(), "growth": info.rss})
        own, quota = rates["cores"] / len(self._cores.usable), self._against_quota()
        self._is_quiet = not (
            (together - own) * len(self._cores.usable) >= CROWDED_CORES
            or rates["growth"] > NOTABLE_BYTES_PER_S
            or quota.get("throttled_quota", 0) > 0
        )

        def holding(byte_count: float) -> dict[str, float]:
            return {"memory_bytes": byte_count, "memory_limit_bytes": limit}

        process = {"utilization": own, **holding(info.rss), **self._own_traffic()}
        return [
            Reading("cpu", "cpu", {"utilization": together, **quota}),
            Reading("process", "process", process),
            Reading("heap", "heap", holding(info.rss - getattr(info, "shared", 0))),
            Reading("memory", "memory", holding(limit - self._memory.free_bytes())),
            *(Reading(f"core:{core}", "core", {"utilization": use}) for core, use in each.items()),
        ]

    def _against_quota(self) -> dict[str, float]:
        if self._quota is None:
            return {}
        try:
            return {"quota_cores": self._quota.cores, **self._quota()}
        except (OSError, ValueError) as error:
            self._unavailable["cpu throttling"] = why_unread(error)
            return {"quota_cores": self._quota.cores}

    def _own_traffic(self) -> dict[str, float]:
        try:
            return self._traffic(traffic_of(self._process))
        except (AttributeError, OSError, ValueError, psutil.Error):
            self._unavailable["process reads and writes"] = "this system does not count them"
            return {}
