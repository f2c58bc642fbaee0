"""Per-core CPU use and this process's memory."""

import os
from contextlib import suppress
from math import nan
from pathlib import Path
from time import perf_counter, process_time

import psutil

from uplift_nb._core.summary import ratio
from uplift_nb._recorder.devices import Reading

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CGROUP_USED = ("memory.current", "memory.usage_in_bytes")
_DROPPABLE = ("", "total_")  # how each version begins the names of its counters


def memory_limit_bytes() -> float:
    """The machine's memory, or the container's limit where that is less."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return float(min(limits))


def free_memory_bytes() -> float:
    """What can still be allocated. A container's cached files can be dropped, so they are free."""
    free = psutil.virtual_memory().available
    for path, used_file, droppable in zip(_CGROUP_LIMITS, _CGROUP_USED, _DROPPABLE, strict=True):
        with suppress(OSError, ValueError, KeyError):
            limit = Path(path)
            stat = dict(map(str.split, limit.with_name("memory.stat").read_text().splitlines()))
            used = int(limit.with_name(used_file).read_text())
            used -= sum(int(stat[droppable + key]) for key in ("inactive_file", "active_file"))
            free = min(free, int(limit.read_text()) - used)
    return float(free)


class HostSampler:
    """Keeps its own counters: `psutil.cpu_percent` has state that the user's code shares."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._limit = memory_limit_bytes()
        self._usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._cores: dict[int, tuple[float, float]] = {}
        self._own = (nan, nan)

    def __call__(self) -> list[Reading]:
        before, self._cores = self._cores, self._core_times()
        readings = []
        busy_s = total_s = 0.0
        for core, (busy, total) in self._cores.items():
            busy_before, total_before = before.get(core, (busy, total))
            use = ratio(max(busy - busy_before, 0), total - total_before)
            readings.append(Reading(f"core:{core}", "core", use, nan, nan))
            busy_s += max(busy - busy_before, 0)
            total_s += total - total_before
        (cpu, wall), self._own = self._own, (process_time(), perf_counter())
        own = ratio(self._own[0] - cpu, (self._own[1] - wall) * len(self._cores))
        memory = self._process.memory_info()
        return [
            Reading("cpu", "cpu", ratio(busy_s, total_s), nan, nan),
            Reading("process", "process", own, memory.rss, self._limit),
            Reading("heap", "heap", nan, memory.rss - getattr(memory, "shared", 0), self._limit),
            *readings,
        ]

    def _core_times(self) -> dict[int, tuple[float, float]]:
        cores = {}
        for core, times in enumerate(psutil.cpu_times(percpu=True)):
            if self._usable is None or core in self._usable:
                # Linux counts guest time a second time under `user` and `nice`.
                total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)
                cores[core] = (total - times.idle - getattr(times, "iowait", 0), total)
        return cores
