"""Simulated AMD cards: a library under the real amdsmi, and the kernel driver's files."""

import ctypes
import importlib
import importlib.metadata
import re
import subprocess
import time
from pathlib import Path

from system import program

NOT_SUPPORTED = 2
HEALTHY = {
    "name": "Simulated Instinct",
    "use": 95,
    "used": 20 * 2**30,
    "total": 64 * 2**30,
    "temperature": 70,
    "critical": 100,
    "power": 400,
    "cap": 560,
    "clock": 1700,
    "max_clock": 1700,
    "speed": 16.0,
    "width": 16,
    "replays": 0,
}
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 4)


def build(home):
    """The binding looks every function up as it is imported. All of them pass on to Python."""
    wrapper = next(f for f in importlib.metadata.files("amdsmi") if f.name == "amdsmi_wrapper.py")
    names = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper.read_text()))
    lines = ["int (*handler)(const char *, void *, void *, void *, void *);"]
    for name in names:
        body = f'return handler ? handler("{name}", a, b, c, d) : 0;'
        lines.append(f"int {name}(void *a, void *b, void *c, void *d) {{ {body} }}")
    library = Path(home, "lib", "libamd_smi.so")
    library.parent.mkdir()
    command = [program("gcc", "cc", package="gcc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input="\n".join(lines).encode(), check=True)
    return library


class Library:
    """Fills the binding's own structures. A card is a dict like `HEALTHY`, and may be changed."""

    def __init__(self, path):
        self.cards = []
        self._types = importlib.import_module("amdsmi.amdsmi_wrapper")
        self._callback = _HANDLER(self._answer)
        self._slot = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "handler")
        self._slot.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._began = time.monotonic()

    def add(self, **values):
        self.cards.append(HEALTHY | values)
        return self.cards[-1]

    def close(self):
        self._slot.value = None

    def _answer(self, name, *arguments):
        method = getattr(self, name.decode().removeprefix("amdsmi_"), None)
        if name in (b"amdsmi_init", b"amdsmi_get_socket_handles", b"amdsmi_get_processor_handles"):
            return method(*arguments) or 0
        try:
            return (
                method(self.cards[arguments[0] - 1], *arguments[1:]) or 0
                if method
                else NOT_SUPPORTED
            )
        except KeyError:
            return NOT_SUPPORTED

    def _at(self, kind, address):
        return getattr(self._types, f"amdsmi_{kind}_t").from_address(address)

    def _list(self, handles, count, array):
        ctypes.c_uint32.from_address(count).value = len(handles)
        if array:
            (ctypes.c_void_p * len(handles)).from_address(array)[:] = handles

    def init(self, *_):
        pass

    def get_socket_handles(self, count, array, *_):
        self._list(list(range(1, len(self.cards) + 1)), count, array)

    def get_processor_handles(self, socket, count, array, _):
        self._list([socket], count, array)

    def get_gpu_asic_info(self, card, out, *_):
        self._at("asic_info", out).market_name = card["name"].encode()

    def get_gpu_enumeration_info(self, card, out, *_):
        self._at("enumeration_info", out).hip_id = card["hip_id"]

    def get_gpu_activity(self, card, out, *_):
        usage = self._at("engine_usage", out)
        usage.gfx_activity, usage.umc_activity = card["use"], 0xFFFF

    def get_gpu_vram_usage(self, card, out, *_):
        usage = self._at("vram_usage", out)
        usage.vram_used, usage.vram_total = card["used"] >> 20, card["total"] >> 20

    def get_gpu_process_list(self, card, count, out, _):
        processes = card.get("processes", [])
        ctypes.c_uint32.from_address(count).value = len(processes)
        slots = (self._types.amdsmi_proc_info_t * len(processes)).from_address(out)
        for slot, (pid, name, held, use) in zip(slots, processes, strict=True):
            slot.pid, slot.name, slot.mem = pid, name.encode(), held
            slot.engine_usage.gfx = int(use * (time.monotonic() - self._began) * 1e9)

    def get_temp_metric(self, card, sensor, metric, out):
        keys = {
            self._types.AMDSMI_TEMP_CURRENT: "temperature",
            self._types.AMDSMI_TEMP_CRITICAL: "critical",
        }
        ctypes.c_int64.from_address(out).value = card[keys[(metric or 0) & 0xFFFFFFFF]]

    def get_power_info(self, card, out, *_):
        info = self._at("power_info", out)
        info.current_socket_power, info.average_socket_power = 0xFFFFFFFF, card["power"]

    def get_power_cap_info(self, card, sensor, out, _):
        info = self._at("power_cap_info", out)
        info.power_cap, info.default_power_cap = (
            card["cap"] * 10**6,
            card.get("default_cap", card["cap"]) * 10**6,
        )

    def get_clock_info(self, card, kind, out, _):
        info = self._at("clk_info", out)
        info.clk, info.max_clk = card["clock"], card["max_clock"]

    def get_pcie_info(self, card, out, *_):
        info = self._at("pcie_info", out)
        info.pcie_static.max_pcie_width, info.pcie_static.max_pcie_speed = 16, 16000
        info.pcie_metric.pcie_width, info.pcie_metric.pcie_speed = (
            card["width"],
            int(card["speed"] * 1e3),
        )
        info.pcie_metric.pcie_bandwidth = card.get("megabits", 0xFFFFFFFF)
        info.pcie_metric.pcie_replay_count = card["replays"]

    def get_violation_status(self, card, out, *_):
        status = self._at("violation_status", out)
        status.active_ppt_pwr, status.active_socket_thrm = card["violations"]

    def get_link_metrics(self, card, out, *_):
        info = self._at("link_metrics", out)
        info.num_links, info.links[0].link_type = 1, self._types.AMDSMI_LINK_TYPE_XGMI
        info.links[0].read = int(card["link_kb_per_s"] * (time.monotonic() - self._began))


def write_files(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")


def add_to_sysfs(root, number, vendor="0x1002", **values):
    card = HEALTHY | values
    files = {
        "vendor": vendor,
        "product_name": card["name"],
        "gpu_busy_percent": card["use"],
        "mem_info_vram_used": card["used"],
        "mem_info_vram_total": card["total"],
        "current_link_speed": f"{card['speed']} GT/s PCIe",
        "current_link_width": card["width"],
        "max_link_speed": "16.0 GT/s PCIe",
        "max_link_width": 16,
        "pcie_replay_count": card["replays"],
        "pp_dpm_sclk": f"0: 500Mhz\n1: {card['max_clock']}Mhz *",
        "hwmon/hwmon3/temp1_input": card["temperature"] * 1000,
        "hwmon/hwmon3/temp1_crit": card["critical"] * 1000,
        "hwmon/hwmon3/power1_average": card["power"] * 10**6,
        "hwmon/hwmon3/power1_cap": card["cap"] * 10**6,
        "hwmon/hwmon3/freq1_input": card["clock"] * 10**6,
    }
    folder = Path(root, f"sys/class/drm/card{number}/device")
    write_files(folder, files)
    write_files(root, {f"sys/class/drm/card{number}-DP-1/status": "connected"})
    return folder
