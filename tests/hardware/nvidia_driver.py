"""Simulated NVIDIA cards: `fake_nvml.c`, and what to fill its table with."""

import ctypes
import importlib.metadata
import os
import subprocess
from math import nan
from pathlib import Path

from system import program

FIRST_INSTANCE, DRIVER = 16, 31
IDLE_BIT, POWER_CAP, SLOWDOWN, SOFT_HEAT, BRAKE = 0x1, 0x4, 0x8, 0x20, 0x80

# A card at work, with nothing wrong.
HEALTHY = {
    "utilization": 96,
    "used": 30e9,
    "total": 40e9,
    "temperature": 64,
    "slowdown_temperature": 89,
    "power_mw": 310e3,
    "power_limit_mw": 400e3,
    "default_power_limit_mw": 400e3,
    "clock": 1410,
    "max_clock": 1410,
    "memory_clock": 1215,
    "reasons": 0,
    "generation": 4,
    "max_generation": 4,
    "width": 16,
    "max_width": 16,
    "replays": 0,
    "rx_kb": 900e3,
    "tx_kb": 60e3,
    "capability": 8,
}
IDLE = {
    "utilization": 0,
    "used": 0,
    "power_mw": 50e3,
    "clock": 210,
    "reasons": IDLE_BIT,
    "rx_kb": 0,
}
GPM = {"capability": 9, "gpm_sm": 80, "gpm_tensor": 12, "gpm_dram": 40}
GPM |= {"gpm_rx_mib": 1000, "gpm_tx_mib": 100}
NVLINK = {"links": 12, "link_mb_per_s": 25e3, "link_quiet_errors": 0, "link_errors": 0}
NVLINK |= {"link_rx_kib": 0, "link_tx_kib": 0}


def build(folder, *options):
    header = next(f for f in importlib.metadata.files("nvidia-nvml-dev") if f.name == "nvml.h")
    library = Path(folder, "libnvidia-ml.so.1")
    command = [program("gcc", "cc", package="gcc"), "-shared", "-fPIC", "-O1", *options]
    command += ["-Wno-deprecated-declarations", f"-I{Path(header.locate()).parent}"]
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run([*command, source, "-o", library, "-lm"], check=True)
    return library


def environment(library, *folders, **settings):
    """For another process that is to find this library, and the tests' own modules."""
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, [*folders, here, here.parent]))
    inherited = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    return inherited | {"LD_LIBRARY_PATH": str(library.parent), "PYTHONPATH": path, **settings}


class Driver:
    def __init__(self, path="libnvidia-ml.so.1"):
        self.library = ctypes.CDLL(str(path))
        self.library.fake_set.argtypes = ctypes.c_int, ctypes.c_char_p, *[ctypes.c_double] * 2
        self.library.fake_reset()
        self._count = 0

    def add(self, name="Simulated A", *, base=HEALTHY, ours=True, at=None, **values):
        """`ours` lists this process on the card, as doing all its work."""
        card = self._count if at is None else at
        self._count += at is None
        self.library.fake_name(card, name.encode())
        values = base | values
        self.set(card, **values)
        if ours:
            self.process(card, 0, os.getpid(), values.get("used"), values.get("utilization"))
        return card

    def set(self, card, **values):
        """None takes a value away."""
        for key, value in values.items():
            self.library.fake_set(card, key.encode(), nan if value is None else value, 0)

    def count(self, card, **rates):
        """Makes counters rise by this much a second."""
        for key, rate in rates.items():
            self.library.fake_set(card, key.encode(), 0, rate)

    def process(self, card, slot, pid, held, sm):
        self.set(card, **{f"pid_{slot}": pid, f"held_{slot}": held, f"sm_{slot}": sm})
