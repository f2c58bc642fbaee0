"""TPU chips, from the metric service of the runtime on this machine."""

import importlib.util
import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from math import nan
from pathlib import Path
from typing import Any

import numpy as np

from uplift_nb._core.hardware import About
from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._recorder.devices import Reading
from uplift_nb._recorder.sampling import Sampler
from uplift_nb._samplers import counters, processes

PORT = "8431"
DEADLINE_S = 1.0
# An answer that takes longer is picked up by the next sample, so that a run can end at once.
WAIT_S = 0.05
BUDGET = 0.005

_GOOGLE = "0x1ae0"
# By PCI id: the chip's name, and how many devices the runtime makes of it.
_CHIPS = {
    "0x0027": ("v2/v3", 2),
    "0x005e": ("v4", 1),
    "0x0063": ("v5e", 1),
    "0x0062": ("v5p", 1),
    "0x006f": ("v6e", 1),
    "0x0076": ("7x", 2),
}
_METRICS = {
    "utilization": ("duty cycle", "tpu.runtime.tensorcore.dutycycle.percent"),
    "memory_bytes": ("memory", "tpu.runtime.hbm.memory.usage.bytes"),
    "memory_limit_bytes": ("memory size", "tpu.runtime.hbm.memory.total.bytes"),
}


def samplers(unavailable: Reasons) -> list[Sampler]:
    chip = _chip()
    if chip is None:
        return []
    if importlib.util.find_spec("tpu_info") is None:
        unavailable["tpu"] = Reason("tpu-info is not installed", "no-tpu-info")
        return []
    runtime = _Runtime(*chip, unavailable)
    return [Sampler("tpu sampling", runtime.read, BUDGET, runtime.close, overdraws=True)]


def _chip() -> tuple[str, int] | None:
    for folder in (counters.ROOT / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError, KeyError):
            if counters.read(folder / "vendor").strip() == _GOOGLE:
                return _CHIPS[counters.read(folder / "device").strip()]
    return None


def _silent(how: str) -> Reason:
    return Reason(f"the TPU runtime {how}", "tpu-silent")


class _Runtime:
    def __init__(self, model: str, devices_per_chip: int, unavailable: Reasons) -> None:
        self._model = f"TPU {model}"
        self._devices_per_chip = devices_per_chip
        self._unavailable = unavailable
        self._chips = 0
        self._is_asked = False
        port = os.environ.get("TPU_RUNTIME_METRICS_PORTS", "").partition(",")[0].strip()
        program = Path(__file__).with_name("tpu_client.py")
        arguments = [port if port.isdecimal() else PORT, str(DEADLINE_S)]
        self._client: Any = subprocess.Popen(
            [sys.executable, program, *arguments, *(name for _, name in _METRICS.values())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of an interrupt's way
        )
        processes.helpers.add(self._client.pid)
        unavailable["tpu"] = _silent("has not been heard from yet")

    def read(self) -> list[Reading]:
        if not self._is_asked:
            with suppress(BrokenPipeError):
                self._client.stdin.write(b"\n")
            self._is_asked = True
        ready = select.poll()
        ready.register(self._client.stdout, select.POLLIN)
        if not ready.poll(WAIT_S * 1e3):
            return []
        self._is_asked = False
        line = self._client.stdout.read(65536)
        if not line:
            self._unavailable["tpu"] = Reason(
                "tpu-info or its gRPC fails to load", "broken-tpu-info"
            )
            return []
        return self._readings(dict(zip(_METRICS, json.loads(line), strict=True)))

    def close(self) -> None:
        with self._client:
            self._client.kill()
        processes.helpers.discard(self._client.pid)

    def _readings(self, answers: dict[str, Any]) -> list[Reading]:
        columns = {metric: found for metric, found in answers.items() if isinstance(found, list)}
        if columns:
            self._unavailable.pop("tpu", None)
            devices = max(len(columns.get(m, ())) for m in ("memory_bytes", "memory_limit_bytes"))
            self._chips = devices // self._devices_per_chip or len(columns.get("utilization", ()))
            columns = {metric: self._by_chip(metric, found) for metric, found in answers.items()}
        else:
            self._unavailable["tpu"] = _silent(f"did not answer ({answers['utilization']})")
        return [
            Reading(
                f"tpu:{chip}",
                "tpu",
                {metric: values[chip] for metric, values in columns.items()},
                About(self._model, chip),
            )
            for chip in range(self._chips)
        ]

    def _by_chip(self, metric: str, values: list[float] | str) -> list[float]:
        """Some chips hold two devices. The duty cycle is given for the chip or for each of them."""
        key = f"tpu {_METRICS[metric][0]}"
        if isinstance(values, str) or not values or not self._chips or len(values) % self._chips:
            self._unavailable[key] = _silent("has not reported it for every chip")
            return [nan] * self._chips
        self._unavailable.pop(key, None)
        each = len(values) // self._chips
        groups = [values[first : first + each] for first in range(0, len(values), each)]
        return [float(np.mean(g)) / 100 if metric == "utilization" else sum(g) for g in groups]
