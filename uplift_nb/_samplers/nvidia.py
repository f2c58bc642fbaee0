"""NVIDIA cards, through NVML."""

import re
from collections import defaultdict
from contextlib import suppress
from math import nan
from time import perf_counter, time
from typing import Any

import numpy as np
import pynvml

from uplift_nb._core.hardware import About
from uplift_nb._core.reasons import Reasons
from uplift_nb._samplers.card import SELDOM_S, Gpu, Missing, NoGpu, Values, every, once
from uplift_nb._samplers.counters import Rates
from uplift_nb._samplers.cuda_order import Slot, slots
from uplift_nb._samplers.nvml import (
    NOT_FOUND,
    NOT_SUPPORTED,
    Refusal,
    call,
    fields,
    first,
    processes_on,
)

_NO_DRIVER = (9, 12)  # it is not loaded, or its library is not there
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_SLOWDOWN_THRESHOLD = 1
_POWER_CAP, _SLOWDOWN, _SOFT_HEAT, _HARD_HEAT, _BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80
_MIB = 2**20

_ALL_LINKS = 0xFFFFFFFF
_LINK_COUNT, _LINK_OUT_KIB, _LINK_IN_KIB = 91, 138, 139
_LINK_SPEEDS = (90, 164)  # MB/s for one link; each generation of cards has one of them
# Totals up to Ampere, then counts for each link; Blackwell has only the last.
_LINK_ERROR_TOTALS, _LINK_ERRORS = (38, 45, 52, 59), ((161, 162, 163), (215,))

_GPM_METRICS = {
    2: ("sm_activity", 0.01),
    5: ("tensor_activity", 0.01),
    10: ("dram_activity", 0.01),
    20: ("pcie_out_bytes_per_s", _MIB),
    21: ("pcie_in_bytes_per_s", _MIB),
}
GPM_INTERVAL_S = 0.11  # it refuses samples that are closer than 100 ms
# These are as new as cards with tensor cores, and have none.
_NO_TENSOR_CORES = re.compile(r"GTX|\bMX\d|\bT(400|5\d0|600|1\d00|2000)\b")


def cards(unavailable: Reasons) -> list[Gpu]:
    """None without a driver. NVML counts its users, so starting it disturbs no other."""
    try:
        call("Init")
        found = slots(unavailable)
    except Refusal as refusal:
        if refusal.code in _NO_DRIVER:
            return []
        raise NoGpu(refusal.reason.text, refusal.reason.code) from None
    if not found:
        raise NoGpu("the NVIDIA driver lists no GPU that can be opened")
    made: list[Gpu] = []
    for ordinal, slot in enumerate(found):
        further = sum(earlier.index == slot.index for earlier in found[:ordinal])
        name = f"gpu:{slot.index}.{further}" if further else f"gpu:{slot.index}"
        made.append(NvidiaCard(name, ordinal, slot, unavailable))
    return made


class NvidiaCard(Gpu):
    """Under MIG, memory and processes are the instance's, and the rest is the whole card's."""

    def __init__(self, name: str, ordinal: int, slot: Slot, unavailable: Reasons) -> None:
        super().__init__(name, About(slot.model, ordinal, "nvidia", _has_tensor(slot)), unavailable)
        self._card, self._part = slot.card, slot.instance or slot.card
        self._gpm = _Gpm(slot)
        self._replays, self._traffic, self._errors = Rates(), Rates(), Rates()
        self._error_fields: list[tuple[int, int]] = []
        self._has_process_use = True
        self._window = every(SELDOM_S, self._pcie_window)
        self._links = once(self._link_count)
        self.readers = {
            "utilization": self._utilization,
            "memory": self._memory,
            "processes": self._processes,
            "temperature": self._temperature,
            "temperature limit": once(
                self._plain("temperature_limit_c", "TemperatureThreshold", _SLOWDOWN_THRESHOLD)
            ),
            "power": self._plain("power_w", "PowerUsage", scale=1e-3),
            "power limit": self._plain("power_limit_w", "EnforcedPowerLimit", scale=1e-3),
            "default power limit": once(
                self._plain("default_power_limit_w", "PowerManagementDefaultLimit", scale=1e-3)
            ),
            "clock": self._plain("clock_mhz", "ClockInfo", _SM_CLOCK),
            "top clock": once(self._plain("max_clock_mhz", "MaxClockInfo", _SM_CLOCK)),
            "memory clock": self._plain("memory_clock_mhz", "ClockInfo", _MEMORY_CLOCK),
            "throttle reasons": self._throttling,
            "PCIe link": self._pcie_link,
            "PCIe limits": once(self._pcie_limits),
            "PCIe replays": self._pcie_replays,
            "GPM metrics": self._gpm.read,
            "PCIe throughput": lambda: {} if self._gpm.has_pcie else self._window(),
            "NVLink throughput": self._link_traffic,
            "NVLink speed": once(self._link_limit),
            "NVLink errors": every(SELDOM_S, self._link_errors),
        }

    def close(self) -> None:
        self._gpm.close()

    def _get(self, what: str, *arguments: Any) -> Any:
        return call(f"DeviceGet{what}", self._card, *arguments)

    def _plain(self, metric: str, what: str, *arguments: Any, scale: float = 1) -> Any:
        return lambda: {metric: self._get(what, *arguments) * scale}

    def _utilization(self) -> Values:
        return {"utilization": call("DeviceGetUtilizationRates", self._part).gpu / 100}

    def _memory(self) -> Values:
        """The second version leaves out what the driver reserves, as nvidia-smi does."""
        version = getattr(pynvml, "nvmlMemory_v2", None)
        memory = first(self._part, ("DeviceGetMemoryInfo", version), ("DeviceGetMemoryInfo",))
        return {"memory_bytes": memory.used, "memory_limit_bytes": memory.total}

    def _processes(self) -> Values:
        held = processes_on(self._part)
        if None in held.values():
            self.note_missing("process memory", "the driver does not tell it")
        uses = self._process_use() if held and self._has_process_use else None
        # In a container, samples may have the host's numbers while the list has the container's.
        # Then the list's processes are not idle for lacking a sample.
        idle = nan if uses is None or (uses and uses.keys().isdisjoint(held)) else 0.0
        clients = {
            pid: {"memory_bytes": nan if size is None else size, "utilization": idle}
            for pid, size in held.items()
        }
        for pid, samples in (uses or {}).items():
            client = clients.setdefault(pid, {"memory_bytes": nan})
            client["utilization"] = float(np.mean(samples)) / 100
        self.report_clients(clients, {})
        return {}

    def _process_use(self) -> dict[int, list[int]] | None:
        """Idle processes are left out. The driver samples at least once a second."""
        uses = defaultdict(list)
        try:
            for sample in call(
                "DeviceGetProcessUtilization", self._part, int((time() - 1.1) * 1e6)
            ):
                if sample.smUtil <= 100:  # some drivers leave rubbish in unused samples
                    uses[sample.pid].append(sample.smUtil)
        except Refusal as refusal:
            if refusal.code != NOT_FOUND:
                self.note_missing("process use", str(refusal))
                self._has_process_use = not refusal.for_good
                return None
        return uses

    def _temperature(self) -> Values:
        ways = ("DeviceGetTemperatureV", 0), ("DeviceGetTemperature", 0)
        return {"temperature_c": first(self._card, *ways)}

    def _throttling(self) -> Values:
        ways = ("DeviceGetCurrentClocksEventReasons",), ("DeviceGetCurrentClocksThrottleReasons",)
        bits = first(self._card, *ways)
        return {
            "throttled_heat": bool(bits & (_SOFT_HEAT | _HARD_HEAT)),
            "throttled_power": bool(bits & _POWER_CAP),
            "throttled_brake": bool(bits & _BRAKE or (bits & _SLOWDOWN and not bits & _HARD_HEAT)),
        }

    def _pcie_link(self) -> Values:
        return {
            "pcie_generation": self._get("CurrPcieLinkGeneration"),
            "pcie_width": self._get("CurrPcieLinkWidth"),
        }

    def _pcie_limits(self) -> Values:
        return {
            "pcie_max_generation": self._get("MaxPcieLinkGeneration"),
            "pcie_max_width": self._get("MaxPcieLinkWidth"),
        }

    def _pcie_replays(self) -> Values:
        return self._replays({"pcie_replays_per_s": self._get("PcieReplayCounter")})

    def _pcie_window(self) -> Values:
        """Each call counts for 20 ms. The byte counters would be quicker, but they wrap."""
        return {
            "pcie_out_bytes_per_s": self._get("PcieThroughput", 0) * 1024,
            "pcie_in_bytes_per_s": self._get("PcieThroughput", 1) * 1024,
        }

    def _link_count(self) -> Values:
        [count] = fields(self._card, [(_LINK_COUNT, 0)])
        if not count:
            raise Refusal(NOT_SUPPORTED)
        return {"count": count}

    def _link_traffic(self) -> Values:
        self._links()
        sent, got = fields(self._card, [(_LINK_OUT_KIB, _ALL_LINKS), (_LINK_IN_KIB, _ALL_LINKS)])
        return self._traffic(
            {"link_out_bytes_per_s": sent * 1024, "link_in_bytes_per_s": got * 1024}
        )

    def _link_limit(self) -> Values:
        count = self._links()["count"]
        _, [speed] = self._first_fields([[(field, 0)] for field in _LINK_SPEEDS])
        return {"link_limit_bytes_per_s": count * speed * 1e6}

    def _link_errors(self) -> Values:
        links = range(int(self._links()["count"]))
        choices = [[(field, link) for field in some for link in links] for some in _LINK_ERRORS]
        choices.insert(0, [(field, 0) for field in _LINK_ERROR_TOTALS])
        known = [self._error_fields] if self._error_fields else choices
        self._error_fields, counts = self._first_fields(known)
        return self._errors({"link_errors_per_s": sum(counts)})

    def _first_fields(
        self, choices: list[list[tuple[int, int]]]
    ) -> tuple[list[tuple[int, int]], list[float]]:
        for wanted in choices[:-1]:
            with suppress(Refusal):
                return wanted, fields(self._card, wanted)
        return choices[-1], fields(self._card, choices[-1])


def _has_tensor(slot: Slot) -> bool:
    with suppress(Missing):
        major, _ = call("DeviceGetCudaComputeCapability", slot.card)
        return major >= 7 and not _NO_TENSOR_CORES.search(slot.model)
    return False


class _Gpm:
    """The performance counters of Hopper and later, as the difference of two samples."""

    def __init__(self, slot: Slot) -> None:
        self.has_pcie = False
        self._slot = slot
        self._samples: list[Any] = []
        self._request: Any = None
        self._taken = 0.0
        self._values: dict[str, float] = {}

    def read(self) -> Values:
        if self._request is None:
            self._prepare()
        elif perf_counter() - self._taken >= GPM_INTERVAL_S:
            self._take()
            self._request.sample1, self._request.sample2 = self._samples
            answers = call("GpmMetricsGet", self._request).metrics[: len(_GPM_METRICS)]
            self._values = {
                metric: answer.value * scale
                for (metric, scale), answer in zip(_GPM_METRICS.values(), answers, strict=True)
                if not answer.nvmlReturn
            }
            self.has_pcie = "pcie_in_bytes_per_s" in self._values
            if "sm_activity" not in self._values:
                raise Refusal(answers[0].nvmlReturn)
        return self._values

    def close(self) -> None:
        while self._samples:
            with suppress(Missing):
                call("GpmSampleFree", self._samples.pop())

    def _prepare(self) -> None:
        if not call("GpmQueryDeviceSupport", self._slot.card).isSupportedDevice:
            raise Refusal(NOT_SUPPORTED)
        self._samples = self._samples or [call("GpmSampleAlloc"), call("GpmSampleAlloc")]
        self._take()
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
        for position, metric in enumerate(_GPM_METRICS):
            request.metrics[position].metricId = metric
        self._request = request

    def _take(self) -> None:
        """Over the older sample, which then becomes the newer."""
        if self._slot.instance:
            number = call("DeviceGetGpuInstanceId", self._slot.instance)
            call("GpmMigSampleGet", self._slot.card, number, self._samples[0])
        else:
            call("GpmSampleGet", self._slot.card, self._samples[0])
        self._samples.reverse()
        self._taken = perf_counter()
