"""AMD cards, through amdsmi."""

from contextlib import suppress
from math import nan
from typing import Any

from uplift_nb._core.hardware import About
from uplift_nb._core.reasons import ReasonCode, Reasons
from uplift_nb._samplers.card import PCIE_GENERATIONS, SELDOM_S, Gpu, Missing, Values, every, once
from uplift_nb._samplers.counters import Rates

_LASTING = (2, 3, 5, 10)  # not supported, not implemented, no such symbol, no permission
_CODES: dict[int, ReasonCode] = {2: "not-supported", 10: "no-permission"}
# For what a card cannot tell, the binding gives "N/A", or lets the largest number of a type pass.
_UNKNOWN = (2**16 - 1, 2**32 - 1, 2**64 - 1)
_HEAT = ("active_socket_thrm", "active_vr_thrm", "active_hbm_thrm")
_XGMI = 2


def _call(binding: Any, name: str, *arguments: Any) -> Any:
    try:
        return getattr(binding, f"amdsmi_{name}")(*arguments)
    except binding.AmdSmiLibraryException as error:
        reason = f"amdsmi says: {str(error.get_error_info()).rpartition(' - ')[2]}"
        code = error.get_error_code()
        raise Missing(reason, _CODES.get(code), for_good=code in _LASTING) from None
    except (binding.AmdSmiException, AttributeError):
        raise Missing("this version of amdsmi cannot read it") from None


def cards(binding: Any, unavailable: Reasons) -> dict[Gpu, str]:
    """In HIP's order, each with its id."""
    _call(binding, "init")
    found = []
    for index, handle in enumerate(_call(binding, "get_processor_handles")):
        model, info = "", {}
        with suppress(Missing):
            model = _call(binding, "get_gpu_asic_info", handle)["market_name"]
        with suppress(Missing):
            info = _call(binding, "get_gpu_enumeration_info", handle)
        position = info["hip_id"] if isinstance(info.get("hip_id"), int) else index
        card = AmdCard(f"gpu:{index}", About(model, vendor="amd"), unavailable, binding, handle)
        found.append((position, index, card, info.get("hip_uuid", "")))
    return {card: uuid for _, _, card, uuid in sorted(found)}


def _number(info: Any, *keys: str) -> float:
    """The first of these that is known."""
    for value in map(info.get, keys):
        if isinstance(value, int) and value not in _UNKNOWN:
            return float(value)
    raise Missing("amdsmi says: N/A")


class AmdCard(Gpu):
    def __init__(
        self, name: str, about: About, unavailable: Reasons, binding: Any, handle: Any
    ) -> None:
        super().__init__(name, about, unavailable)
        self._binding, self._handle = binding, handle
        self._replays, self._traffic, self._engines = Rates(), Rates(), Rates()
        self._pcie = every(0.05, lambda: self._get("pcie_info"))  # four readers share one call
        self.note_missing("SM and tensor activity", "amdsmi has no such figure")
        self.note_missing("PCIe direction", "amdsmi gives the sum of both, shown as inward")
        self.readers = {
            "utilization": lambda: self._activity("utilization", "gfx_activity"),
            "DRAM activity": lambda: self._activity("dram_activity", "umc_activity"),
            "memory": self._memory,
            "processes": self._processes,
            "temperature": lambda: {"temperature_c": self._temperature("CURRENT")},
            "temperature limit": once(
                lambda: {"temperature_limit_c": self._temperature("CRITICAL")}
            ),
            "power": self._power,
            "power limit": self._power_limit,
            "clock": self._clock,
            "memory clock": lambda: {"memory_clock_mhz": _number(self._clocks("MEM"), "clk")},
            "throttle reasons": every(SELDOM_S, self._throttling),
            "PCIe link": self._pcie_link,
            "PCIe limits": once(self._pcie_limits),
            "PCIe replays": lambda: self._replays(
                {"pcie_replays_per_s": self._pcie_metric("pcie_replay_count")}
            ),
            "PCIe throughput": lambda: {
                "pcie_in_bytes_per_s": self._pcie_metric("pcie_bandwidth") * 1e6 / 8
            },
            "XGMI throughput": self._link_traffic,
        }

    def _get(self, what: str, *arguments: Any) -> Any:
        return _call(self._binding, f"get_{what}", self._handle, *arguments)

    def _activity(self, metric: str, key: str) -> Values:
        return {metric: _number(self._get("gpu_activity"), key) / 100}

    def _memory(self) -> Values:
        usage = self._get("gpu_vram_usage")
        return {
            "memory_bytes": usage["vram_used"] * 2**20,
            "memory_limit_bytes": usage["vram_total"] * 2**20,
        }

    def _processes(self) -> Values:
        """Compute queues often leave the engine's time at 0, which then says nothing."""
        listed = self._get("gpu_process_list")
        busy = {str(p["pid"]): p["engine_usage"]["gfx"] / 1e9 or nan for p in listed}
        uses = self._engines(busy)
        if any(not seconds > 0 for seconds in busy.values()):
            self.note_missing("process use", "the driver does not count it for every process")
        self.report_clients(
            {
                p["pid"]: {"memory_bytes": p["mem"], "utilization": uses[str(p["pid"])]}
                for p in listed
            },
            {p["pid"]: p["name"].rpartition("/")[2] for p in listed if p["name"] != "N/A"},
        )
        return {}

    def _temperature(self, metric: str) -> float:
        """The hottest spot decides on throttling. Older cards have only the edge's sensor."""
        sensors, metrics = (
            self._binding.AmdSmiTemperatureType,
            self._binding.AmdSmiTemperatureMetric,
        )
        with suppress(Missing):
            return float(self._get("temp_metric", sensors.HOTSPOT, metrics[metric]))
        return float(self._get("temp_metric", sensors.EDGE, metrics[metric]))

    def _power(self) -> Values:
        info = self._get("power_info")
        return {"power_w": _number(info, "current_socket_power", "average_socket_power")}

    def _power_limit(self) -> Values:
        info = self._get("power_cap_info")
        return {
            "power_limit_w": _number(info, "power_cap") / 1e6,
            "default_power_limit_w": _number(info, "default_power_cap") / 1e6 or nan,
        }

    def _clocks(self, kind: str) -> Any:
        return self._get("clock_info", self._binding.AmdSmiClkType[kind])

    def _clock(self) -> Values:
        info = self._clocks("GFX")
        return {"clock_mhz": _number(info, "clk"), "max_clock_mhz": _number(info, "max_clk")}

    def _throttling(self) -> Values:
        """The call watches the card for 100 ms."""
        status = self._get("violation_status")
        return {
            "throttled_power": _number(status, "active_ppt_pwr"),
            "throttled_heat": any(status.get(key) is True for key in _HEAT),
            "throttled_brake": status.get("active_prochot_thrm") is True,
        }

    def _pcie_metric(self, key: str) -> float:
        return _number(self._pcie()["pcie_metric"], key)

    def _pcie_link(self) -> Values:
        return {
            "pcie_generation": PCIE_GENERATIONS.get(self._pcie_metric("pcie_speed") / 1e3, nan),
            "pcie_width": self._pcie_metric("pcie_width"),
        }

    def _pcie_limits(self) -> Values:
        info = self._pcie()["pcie_static"]
        return {
            "pcie_max_generation": PCIE_GENERATIONS.get(_number(info, "max_pcie_speed") / 1e3, nan),
            "pcie_max_width": _number(info, "max_pcie_width"),
        }

    def _link_traffic(self) -> Values:
        info = self._get("link_metrics")
        links = [link for link in info["links"][: info["num_links"]] if link["link_type"] == _XGMI]
        if not links:
            raise Missing("the card has no such link")
        got, sent = (sum(_number(link, key) for link in links) * 1e3 for key in ("read", "write"))
        return self._traffic({"link_in_bytes_per_s": got, "link_out_bytes_per_s": sent})
