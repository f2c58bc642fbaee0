"""Disks, the wait for them, and the network. All three are counted for the whole machine."""

import functools
from collections import defaultdict
from contextlib import suppress
from math import nan

import psutil

from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._core.summary import ratio
from uplift_nb._recorder.devices import Reading
from uplift_nb._samplers import counters
from uplift_nb._samplers.counters import NOTABLE_BYTES_PER_S, Rates, read, why_unread

SECTOR_BYTES = 512
_NOT_DISKS = ("loop", "ram", "zram", "sr", "fd")
# What passes through these is this machine's own, or is counted on a real interface as well.
_NOT_NETWORKS = ("lo", "Loopback", "veth", "docker", "br-", "virbr", "cali", "cni", "ifb")
_NOTABLE = {"read_bytes_per_s": NOTABLE_BYTES_PER_S, "utilization": 0.1, "pressure": 0.05}


class TrafficSampler:
    def __init__(self, unavailable: Reasons) -> None:
        self._unavailable = unavailable
        self._parts = {"disk": self._disks, "I/O pressure": self._pressure, "network": self._nets}
        self._rates: dict[str, Rates] = defaultdict(Rates)
        self._is_disk = functools.cache(_is_disk)
        self._capacity = functools.cache(_bytes_per_s)
        self._latest: list[Reading] = []

    def is_quiet(self) -> bool:
        return not any(
            reading.values.get(name, 0) > notable
            for reading in self._latest
            for name, notable in _NOTABLE.items()
        )

    def __call__(self) -> list[Reading]:
        readings: list[Reading] = []
        for what, part in list(self._parts.items()):
            try:
                found = part()
            except (OSError, ValueError, IndexError) as error:
                found, reason = [], why_unread(error)
            else:
                reason = Reason("the system shows none in use")
            if not found:
                self._unavailable[what] = reason
                del self._parts[what]
            readings += found
        self._latest = readings
        return readings

    def _disks(self) -> list[Reading]:
        """psutil leaves out the queue, which tells a saturated disk from a merely busy one."""
        readings = []
        for _, _, name, *words in map(
            str.split, read(counters.ROOT / "proc/diskstats").splitlines()
        ):
            if (
                name.startswith(_NOT_DISKS)
                or words[0] == words[4] == "0"
                or not self._is_disk(name)
            ):
                continue
            reads, _, read_sectors, read_ms, writes, _, written, write_ms, _, busy_ms, queue_ms = (
                map(int, words[:11])
            )
            values = self._rates[f"disk:{name}"](
                {
                    "utilization": busy_ms / 1e3,
                    "read_bytes_per_s": read_sectors * SECTOR_BYTES,
                    "write_bytes_per_s": written * SECTOR_BYTES,
                    "operations_per_s": reads + writes,
                    "queue_depth": queue_ms / 1e3,
                    "latency_s": (read_ms + write_ms) / 1e3,
                }
            )
            values["latency_s"] = ratio(values["latency_s"], values["operations_per_s"])
            values["utilization"] = min(values["utilization"], 1.0)
            readings.append(Reading(f"disk:{name}", "disk", values))
        return readings

    def _pressure(self) -> list[Reading]:
        """The part of the time in which some task waited for storage."""
        some = read(counters.ROOT / "proc/pressure/io").splitlines()[0]
        waited_s = int(some.rpartition("total=")[2]) / 1e6
        return [Reading("io", "io", self._rates["io"]({"pressure": waited_s}))]

    def _nets(self) -> list[Reading]:
        readings = []
        for name, counts in psutil.net_io_counters(pernic=True, nowrap=False).items():
            if name.startswith(_NOT_NETWORKS) or not counts.bytes_recv:
                continue
            values = self._rates[f"net:{name}"](
                {"read_bytes_per_s": counts.bytes_recv, "write_bytes_per_s": counts.bytes_sent}
            )
            values["utilization"] = max(values.values()) / self._capacity(name)
            readings.append(Reading(f"net:{name}", "net", values))
        return readings


def _is_disk(name: str) -> bool:
    """A partition's traffic is counted under its disk as well."""
    return not (counters.ROOT / "sys/class/block" / name / "partition").exists()


def _bytes_per_s(interface: str) -> float:
    """A virtual interface has no speed, or says -1."""
    with suppress(OSError, ValueError):
        megabits = int(read(counters.ROOT / "sys/class/net" / interface / "speed"))
        if megabits > 0:
            return megabits * 1e6 / 8
    return nan
