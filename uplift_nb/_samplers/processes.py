"""This process's children, who else is on its cores, and how long its threads queue for one."""

import os
from contextlib import suppress
from math import nan
from time import perf_counter, process_time
from typing import Any, NamedTuple

import psutil

from uplift_nb._core.hardware import About
from uplift_nb._core.reasons import Reasons
from uplift_nb._recorder.devices import Reading
from uplift_nb._samplers import counters
from uplift_nb._samplers.counters import Rates, read, why_unread
from uplift_nb._samplers.host import CROWDED_CORES, Cores, traffic_of

NOTABLE_CORES, MOST_NAMED = 0.1, 8

# Children that are the kit's, and none of the user's loaders.
helpers: set[int] = set()


class _Entry(NamedTuple):
    process: psutil.Process
    own_s: float
    cpu_s: float  # with that of its reaped children


class ProcessSampler:
    def __init__(self, unavailable: Reasons) -> None:
        self._unavailable = unavailable
        self._cores = Cores()
        self._own, self._others = Rates(), Rates()
        self._children = _Rises()
        self._queueing = _Rises()
        self._reaped_s = _reaped_s()
        self._child_s: dict[int, float] = {}
        self._time = nan
        self._is_crowded = False

    def is_quiet(self) -> bool:
        return not (self._is_crowded or self._child_s)

    def __call__(self) -> list[Reading]:
        count = len(self._cores.usable)
        foreign = self._cores()[0] * count - self._own({"cores": process_time()})["cores"]
        # Going through all processes is costly, and so is done only then.
        self._is_crowded = is_crowded = foreign >= CROWDED_CORES
        # `children` takes one snapshot of all processes. On Windows, each `ppid` would take one.
        children = psutil.Process().children(recursive=True) if _has_children() else []
        family = {child.pid for child in children}
        entries = _census(set(psutil.pids()) if is_crowded else family)
        span_s, self._time = perf_counter() - self._time, perf_counter()
        readings = self._of_children({pid: entries[pid] for pid in family & set(entries)}, span_s)
        strangers = {p: e for p, e in entries.items() if p not in family and p != os.getpid()}
        readings += self._of_strangers(strangers)
        if is_crowded:
            return [*readings, *self._queued(span_s)]
        self._queueing = _Rises()
        return readings

    def _of_children(self, children: dict[int, _Entry], span_s: float) -> list[Reading]:
        """A child's time counts while it lives, and then passes to its parent."""
        before_s = self._reaped_s + sum(self._child_s.values())
        self._reaped_s = _reaped_s()
        self._child_s = {pid: child.cpu_s for pid, child in children.items()}
        cpu_s = max(self._reaped_s + sum(self._child_s.values()) - before_s, 0)
        memory = 0.0
        counts: dict[tuple[int, str], float] = {}
        for pid, child in children.items():
            with suppress(AttributeError, OSError, ValueError, psutil.Error):
                memory += child.process.memory_info().rss
                counts |= {(pid, key): n for key, n in traffic_of(child.process).items()}
        values: dict[str, float] = {"read_bytes_per_s": 0, "write_bytes_per_s": 0}
        for (_, key), rise in self._children(counts).items():
            values[key] += rise
        values["utilization"] = cpu_s / len(self._cores.usable)
        values = {key: amount / span_s for key, amount in values.items()}
        values |= {"processes": len(children), "memory_bytes": memory}
        return [Reading("children", "children", values)]

    def _of_strangers(self, strangers: dict[int, _Entry]) -> list[Reading]:
        rates = self._others({str(pid): entry.own_s for pid, entry in strangers.items()})
        busy = sorted((-cores, int(pid)) for pid, cores in rates.items() if cores >= NOTABLE_CORES)
        return [
            Reading(
                f"pid:{pid}@cpu",
                "client",
                {"utilization": -cores / len(self._cores.usable)},
                About(name_of(pid), on="cpu", pid=pid),
            )
            for cores, pid in busy
            if self._shares_cores(strangers[pid].process)
        ][:MOST_NAMED]

    def _shares_cores(self, process: psutil.Process) -> bool:
        with suppress(AttributeError, psutil.Error):
            return process.cpu_num() in self._cores.usable
        return True

    def _queued(self, span_s: float) -> list[Reading]:
        waits = {}
        folders = [counters.ROOT / "proc" / str(pid) / "task" for pid in ("self", *self._child_s)]
        for folder in folders:
            try:
                for thread in os.listdir(folder):
                    with suppress(OSError):  # it has ended
                        waits[thread] = int(read(folder / thread / "schedstat").split()[1]) / 1e9
                if not waits:
                    read(folder.with_name("schedstat"))
            except OSError as error:
                if folder is folders[0]:
                    self._unavailable["waiting for a core"] = why_unread(error)
        rises = self._queueing(waits)
        queued = sum(rises.values()) / span_s if rises else nan
        return [Reading("scheduler", "scheduler", {"queued_threads": queued})]


class _Rises:
    """For counters that come and go. A new one counts from nothing, except in the first call."""

    def __init__(self) -> None:
        self._before: dict[Any, float] | None = None

    def __call__(self, counts: dict[Any, float]) -> dict[Any, float]:
        before, self._before = self._before, counts
        if before is None:
            return {}
        return {key: max(count - before.get(key, 0), 0) for key, count in counts.items()}


def _reaped_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # this reaps none
    except ChildProcessError:
        return False
    except (AttributeError, OSError):
        pass
    return True


def _census(pids: set[int]) -> dict[int, _Entry]:
    """Not `psutil.process_iter`, whose cache the user's code shares."""
    entries = {}
    for pid in pids - helpers:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            own_s, reaped_s = sum(times[:2]), sum(times[2:4])
            entries[pid] = _Entry(process, own_s, own_s + reaped_s)
    return entries


def read_parent_command() -> str:
    """The program that started this one, with the module or script that it runs."""
    with suppress(psutil.Error):
        return " ".join(psutil.Process(os.getppid()).cmdline()[:3])
    return ""


def name_of(pid: int) -> str:
    """Of one of the user's own programs. Other people's stay unnamed, since reports are shared."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.username() == psutil.Process().username():
            return process.name()
    return ""


def is_ours(pid: int) -> bool:
    """Under MPS, the driver books this process's work to the server that runs it."""
    with suppress(psutil.Error):
        if psutil.Process(pid).name().startswith("nvidia-cuda-mps"):
            return True
        while pid > 1 and pid != os.getpid():
            pid = psutil.Process(pid).ppid()
    return pid == os.getpid()
