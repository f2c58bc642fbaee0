"""The limits of the container, or the job, that this process runs in."""

from contextlib import suppress
from math import nan
from pathlib import Path
from time import process_time

import psutil

from uplift_nb._core.summary import ratio
from uplift_nb._samplers import counters
from uplift_nb._samplers.counters import Rates, read, table

# For each version: the limit's file, the use's file, and how the names in `memory.stat` begin.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def folders(controller: str) -> list[Path]:
    """This process's group and those above it, whose limits bind it too."""
    try:
        groups = [line.split(":", 2) for line in _lines("cgroup")]
        mounts = [line.split() for line in _lines("mountinfo") if " - cgroup" in line]
    except OSError:
        return []
    paths = {name: path for _, names, path in groups for name in names.split(",")}
    # A hybrid layout has both versions, and a controller belongs to the first if that lists it.
    if controller in paths:
        mounts = [m for m in mounts if m[-3] == "cgroup" and controller in m[-1].split(",")]
    else:
        mounts = [m for m in mounts if m[-3] == "cgroup2"]
    if not mounts:
        return []
    group, shown = Path(paths.get(controller) or paths.get("", "/")), mounts[-1][3]
    top = counters.ROOT / mounts[-1][4].lstrip("/")
    # A container is often shown only its own part of the tree.
    inner = group.relative_to(shown) if group.is_relative_to(shown) else Path()
    return [top / part for part in (inner, *inner.parents)]


def _lines(name: str) -> list[str]:
    return read(counters.ROOT / "proc/self" / name).splitlines()


class CpuQuota:
    def __init__(self, cores: float, folder: Path) -> None:
        self.cores = cores
        self._folder = folder
        self._usage = folder / "cpuacct.usage"
        self._has_usage = self._usage.exists()
        self._rates = Rates()

    def __call__(self) -> dict[str, float]:
        stat = table(self._folder / "cpu.stat")
        if "usage_usec" in stat:
            used_s = stat["usage_usec"] / 1e6
        else:
            used_s = int(read(self._usage)) / 1e9 if self._has_usage else process_time()
        counts = {name: stat.get(name, nan) for name in ("nr_periods", "nr_throttled")}
        rates = self._rates(counts | {"cores": used_s})
        periods = rates["nr_periods"]
        return {
            "quota_utilization": rates["cores"] / self.cores,
            "throttled_quota": ratio(rates["nr_throttled"], periods) if periods else 0.0,
        }


def cpu_quota() -> CpuQuota | None:
    """The tightest one."""
    quotas = []
    for folder in folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join(read(folder / name) for name in names).split())
                quotas += [(quota / period, folder)] if quota > 0 else []
    return CpuQuota(*min(quotas)) if quotas else None


class Memory:
    """The machine's, or the container's where that has less."""

    def __init__(self) -> None:
        self.limit_bytes = total = float(psutil.virtual_memory().total)
        self._groups: list[tuple[int, Path, str]] = []
        for folder in folders("memory"):
            for limit_file, used_file, prefix in _MEMORY_FILES:
                with suppress(OSError, ValueError):
                    if (limit := int(read(folder / limit_file))) < total:
                        self._groups.append((limit, folder / used_file, prefix))
                        self.limit_bytes = min(self.limit_bytes, limit)

    def free_bytes(self) -> float:
        """What can still be allocated. Cached files can be dropped, so they are free."""
        free = psutil.virtual_memory().available
        for limit, used_file, prefix in self._groups:
            with suppress(OSError, ValueError, KeyError):
                stat = table(used_file.with_name("memory.stat"))
                cached = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                free = min(free, limit - int(read(used_file)) + cached)
        return float(min(free, self.limit_bytes))
