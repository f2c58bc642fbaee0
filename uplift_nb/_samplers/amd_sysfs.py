"""AMD cards, from the files of the kernel's driver."""

import re
from contextlib import suppress
from math import nan
from pathlib import Path

from uplift_nb._core.hardware import About
from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._samplers import counters
from uplift_nb._samplers.card import PCIE_GENERATIONS, Gpu, Missing, Reader, Values, once
from uplift_nb._samplers.counters import Rates, read, why_unread

AMD = "0x1002"


def cards(unavailable: Reasons, why_no_amdsmi: Reason) -> dict[Gpu, str]:
    """In the order of the bus, each with its id."""
    entries = (counters.ROOT / "sys/class/drm").glob("card*")
    folders = sorted((e / "device").resolve() for e in entries if re.fullmatch(r"card\d+", e.name))
    found: dict[Gpu, str] = {}
    for folder in folders:
        if _word(folder / "vendor") == AMD:
            about = About(_word(folder / "product_name"), vendor="amd")
            card = SysfsCard(f"gpu:{len(found)}", about, unavailable, folder)
            # `pcie_bw` would give the throughput, and takes a second to read.
            for what in ("processes", "throttle reasons", "PCIe throughput"):
                card.note_missing(what, why_no_amdsmi)
            found[card] = f"GPU-{_word(folder / 'unique_id')}"
    return found


def _word(path: Path) -> str:
    with suppress(OSError):
        return read(path).strip()
    return ""


def _text(*paths: Path) -> str:
    """Of the first that exists. While a card sleeps or resets, reading is refused."""
    try:
        return read(next((path for path in paths[:-1] if path.exists()), paths[-1]))
    except FileNotFoundError:
        raise Missing("the driver has no file for it") from None
    except OSError as error:
        reason = why_unread(error)
        raise Missing(reason.text, reason.code, for_good=False) from None


def _number(*paths: Path) -> float:
    """Some have a unit after it, as in "16.0 GT/s PCIe"."""
    if found := re.match(r"\s*(\d+(\.\d+)?)", _text(*paths)):
        return float(found[1])
    raise Missing("the driver does not know it", for_good=False)


class SysfsCard(Gpu):
    def __init__(self, name: str, about: About, unavailable: Reasons, folder: Path) -> None:
        super().__init__(name, about, unavailable)
        self._folder = folder
        sensors = next(folder.glob("hwmon/hwmon*"), folder / "hwmon")
        # The second sensor is the hottest spot, which decides on throttling.
        heat = "temp2" if (sensors / "temp2_input").exists() else "temp1"
        replays = Rates()

        def plain(metric: str, scale: float, *paths: Path) -> Reader:
            return lambda: {metric: _number(*paths) * scale}

        power = sensors / "power1_average", sensors / "power1_input"
        self.readers = {
            "utilization": plain("utilization", 0.01, folder / "gpu_busy_percent"),
            "DRAM activity": plain("dram_activity", 0.01, folder / "mem_busy_percent"),
            "memory": plain("memory_bytes", 1, folder / "mem_info_vram_used"),
            "memory size": once(plain("memory_limit_bytes", 1, folder / "mem_info_vram_total")),
            "temperature": plain("temperature_c", 1e-3, sensors / f"{heat}_input"),
            "temperature limit": once(plain("temperature_limit_c", 1e-3, sensors / f"{heat}_crit")),
            "power": plain("power_w", 1e-6, *power),
            "power limit": plain("power_limit_w", 1e-6, sensors / "power1_cap"),
            "default power limit": once(
                plain("default_power_limit_w", 1e-6, sensors / "power1_cap_default")
            ),
            "clock": plain("clock_mhz", 1e-6, sensors / "freq1_input"),
            "memory clock": plain("memory_clock_mhz", 1e-6, sensors / "freq2_input"),
            "top clock": once(self._top_clock),
            "PCIe link": lambda: self._link("current", "pcie"),
            "PCIe limits": once(lambda: self._link("max", "pcie_max")),
            "PCIe replays": lambda: replays(
                {"pcie_replays_per_s": _number(folder / "pcie_replay_count")}
            ),
        }

    def _top_clock(self) -> Values:
        levels = re.findall(r"(\d+)\s*mhz", _text(self._folder / "pp_dpm_sclk").lower())
        if not levels:
            raise Missing("the driver does not know it")
        return {"max_clock_mhz": max(map(float, levels))}

    def _link(self, which: str, prefix: str) -> Values:
        speed = _number(self._folder / f"{which}_link_speed")
        return {
            f"{prefix}_generation": PCIE_GENERATIONS.get(speed, nan),
            f"{prefix}_width": _number(self._folder / f"{which}_link_width"),
        }
