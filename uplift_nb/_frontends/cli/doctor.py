"""`uplift-nb doctor`: what can be read on this machine, what cannot, and how to change that."""

import importlib.metadata
import time
from collections.abc import Iterator
from math import inf

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.hardware import ACCELERATORS, Device
from uplift_nb._core.reasons import Reason, ReasonCode, Reasons
from uplift_nb._diagnosis.advice import advice_for
from uplift_nb._diagnosis.placement import can_train
from uplift_nb._frameworks import survey
from uplift_nb._frameworks.modules import MODULES
from uplift_nb._recorder.devices import DeviceLog
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.sampling import Sampling
from uplift_nb._samplers import OPENERS
from uplift_nb._views import text
from uplift_nb._views.overview import missing

# Rates need two samples, and some are taken only once a second. A driver may be slow to start.
LISTENING_S, LONGEST_S = 1.5, 10.0

_PACKAGES = (
    *(m.replace("_", "-") for m in MODULES),
    "nvidia-ml-py",
    "amdsmi",
    "tpu-info",
    "psutil",
)
_REMEDIES: dict[ReasonCode | None, str] = {
    "no-driver": "If this machine has a GPU, install its driver. A container needs `--gpus all`, "
    "or for AMD `--device /dev/kfd --device /dev/dri`. On Colab, change the runtime type.",
    "old-driver": "Update the driver, or run `pip install -U nvidia-ml-py`.",
    "driver-mismatch": "The driver was updated while in use. Reboot.",
    "driver-hangs": "The driver hangs. If `nvidia-smi` or `amd-smi` does too, reboot.",
    "gpu-hidden": "Unset that variable, or list a GPU in it.",
    "gpu-lost": "The GPU has fallen off the bus. An administrator has to reset it, or reboot.",
    "gpu-order-unknown": "Set `CUDA_DEVICE_ORDER=PCI_BUS_ID` before training.",
    "no-permission": "Ask an administrator for access to the device files, or to the counters.",
    "not-supported": "Nothing: this GPU, its MIG mode or its virtual machine does not offer it.",
    "no-amdsmi": "Install ROCm, and then the matching `pip install amdsmi`.",
    "broken-amdsmi": "Install the amdsmi that comes with your ROCm, and set `ROCM_PATH`.",
    "no-tpu-info": "Run `pip install tpu-info`.",
    "broken-tpu-info": "Run `pip install -U tpu-info`.",
    "tpu-silent": "It answers only while a program uses the TPU. Try again during training.",
    "no-kernel-counter": "Only Linux has this counter. Pressure needs version 4.20 or later, "
    "started with `psi=1`.",
    None: "None is known. The findings do without it.",
}


def doctor() -> int:
    devices, unavailable = _listen()
    blocks = {
        "Installed": [", ".join(_versions())],
        "Can be read": list(_readable(devices)),
        "Cannot be read": list(_unreadable(unavailable)) or ["Nothing is missing."],
        "Frameworks": list(_frameworks(devices, unavailable)),
    }
    print("\n\n".join(text.listing(title, lines) for title, lines in blocks.items()))
    return 0


def _listen() -> tuple[tuple[Device, ...], Reasons]:
    log, faults = DeviceLog(), Faults()
    unavailable: Reasons = {}
    sampling = Sampling(log, unavailable, faults)
    for name, opener in OPENERS.items():
        sampling.open(name, opener)
    deadline = time.monotonic() + LONGEST_S
    time.sleep(LISTENING_S)
    while sampling.silent(LISTENING_S / 2) and time.monotonic() < deadline:
        time.sleep(LISTENING_S)
    sampling.stop()
    return log.series(0.0, inf), unavailable | faults.off


def _versions() -> Iterator[str]:
    found = importlib.metadata.packages_distributions()
    for package in _PACKAGES:
        for name in dict.fromkeys(found.get(package, [package])):
            try:
                yield f"{name} {importlib.metadata.version(name)}"
            except importlib.metadata.PackageNotFoundError:
                yield f"no {name}"


def _readable(devices: tuple[Device, ...]) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for device in devices:
        metrics = [name for name, values in device.metrics.items() if not np.isnan(values).all()]
        if metrics and device.kind not in ("core", "client"):
            label = f" ({device.about.label})" if device.about.label else ""
            alike.setdefault(", ".join(metrics), []).append(device.name + label)
    for metrics_text, names in alike.items():
        yield f"{', '.join(names)}: {metrics_text}"
    yield f"{units.cores(sum(device.kind == 'core' for device in devices))}: utilization"
    for device in devices:
        if (quota := device.latest("quota_cores")) > 0:
            yield f"The CPU quota is {units.cores(quota)}."
        if device.kind == "memory":
            yield f"The memory limit is {units.size(device.latest('memory_limit_bytes'))}."


def _unreadable(unavailable: Reasons) -> Iterator[str]:
    by_code: dict[ReasonCode | None, dict[str, str]] = {}
    for what, why in unavailable.items():
        by_code.setdefault(why.code if isinstance(why, Reason) else None, {})[what] = str(why)
    for code, reasons in by_code.items():
        yield from (f"{sentence}\nFix: {_REMEDIES[code]}" for sentence in missing(reasons))


def _frameworks(devices: tuple[Device, ...], unavailable: Reasons) -> Iterator[str]:
    present = [device for device in devices if device.kind in ACCELERATORS and can_train(device)]
    is_tpu = "tpu" in unavailable or any(device.kind == "tpu" for device in present)
    maker = "tpu" if is_tpu else present[0].about.vendor if present else None
    found = survey.frameworks()
    for name, placement in found.items():
        if isinstance(placement, str):
            yield f"{name}: {placement}."
        elif placement.seen:
            yield f"{name} sees {units.count(placement.seen, placement.kind.upper())}."
        elif maker:
            why, fix = advice_for(placement.framework).explain_cpu(placement, maker)
            yield f"{name} would train on the CPU: {why}.\nFix: {fix}"
        else:
            yield f"{name} trains on the CPU."
    if not found:
        yield "No framework that the kit knows is installed. Mark steps with `uplift_nb.step()`."
