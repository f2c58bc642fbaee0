"""Writes the simulated recordings of six hardware faults that `gpu-is-slow.ipynb` opens.

    python tools/simulated_faults.py

The figures are invented, and every page says so. The files go into the package, because on Colab a
notebook has nothing beside it but the wheel.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from uplift_nb._api.recording import Recording
from uplift_nb._core.hardware import About, Device, Floats, Placement
from uplift_nb._core.measurements import Run, Stage, Steps
from uplift_nb._core.risks import StageRisks
from uplift_nb._core.source import Source

FOLDER = Path(__file__).resolve().parents[1] / "uplift_nb" / "simulated"
SECONDS, SAMPLE_S, CORES = 60.0, 0.5, 16
_TIMES = np.arange(SAMPLE_S, SECONDS, SAMPLE_S)

# A number, or a function of the time.
Signal = Any
_HEALTHY: Mapping[str, Mapping[str, Signal]] = {
    "gpu:0": {
        **{"utilization": 0.95, "memory_bytes": 38e9, "memory_limit_bytes": 40e9},
        **{"temperature_c": 66, "temperature_limit_c": 89, "power_w": 330, "power_limit_w": 400},
        **{"clock_mhz": 1410, "max_clock_mhz": 1410},
        **{"throttled_heat": 0, "throttled_power": 0, "throttled_brake": 0},
        **{"pcie_generation": 4, "pcie_max_generation": 4, "pcie_width": 16, "pcie_max_width": 16},
        "pcie_in_bytes_per_s": 4e8,
    },
    "cpu": {"utilization": 0.2},
    "process": {"utilization": 0.18, "memory_bytes": 6e9, "read_bytes_per_s": 0},
    "memory": {"memory_bytes": 9e9, "memory_limit_bytes": 64e9},
    "disk:sda": {"utilization": 0, "read_bytes_per_s": 0, "write_bytes_per_s": 0},
    **{f"core:{number}": {"utilization": 0.2} for number in range(CORES)},
}


@dataclass(frozen=True)
class _Scene:
    compute_s: Signal = 0.08
    wait_s: Signal = 0.0
    changes: Mapping[str, Mapping[str, Signal]] = field(default_factory=dict)
    stage: Stage | None = None


def _now_and_then(usually: float, meanwhile: float) -> Callable[[Floats], Floats]:
    return lambda time: np.where(time % 20 > 9, meanwhile, usually)


def _stage(method: str, kind: str, function: str | None, seconds: float, **facts: Any) -> Stage:
    stage = Stage(method, f"{method}({function or ''})", kind, Source(function), **facts)
    stage = replace(stage, risks=StageRisks(threads=None, prefetch=None))
    return replace(stage, per_batch_s=seconds, per_element_s=seconds / 128, element_bytes=6e5)


FAULTS = {
    "starved-cpu": _Scene(
        wait_s=0.17,
        stage=_stage("map", "map", "augment", 0.25),
        changes={
            "gpu:0": {"utilization": 0.31, "power_w": 140},
            "cpu": {"utilization": 0.08},
            "process": {"utilization": 0.07},
            **{f"core:{n}": {"utilization": 0.02 if n else 0.98} for n in range(CORES)},
        },
    ),
    "slow-storage": _Scene(
        wait_s=_now_and_then(0.0, 0.3),
        stage=_stage("TFRecordDataset", "reader", None, 0.13, reads_files=True),
        changes={
            "gpu:0": {"utilization": _now_and_then(0.95, 0.2)},
            "process": {"utilization": 0.03, "read_bytes_per_s": _now_and_then(0, 9e7)},
            "disk:sda": {
                "utilization": _now_and_then(0, 0.8),
                "read_bytes_per_s": _now_and_then(0, 9e7),
                "queue_depth": _now_and_then(0, 1),
            },
            "io": {"pressure": _now_and_then(0, 0.75)},
        },
    ),
    "narrow-link": _Scene(
        compute_s=0.2,
        changes={
            "gpu:0": {
                **{"utilization": 0.38, "power_w": 160, "pcie_in_bytes_per_s": 7.8e8},
                **{"pcie_generation": 1, "pcie_width": 4},
            }
        },
    ),
    "hot-gpu": _Scene(
        compute_s=_now_and_then(0.08, 0.135),
        changes={
            "gpu:0": {
                "throttled_heat": _now_and_then(0, 1),
                "clock_mhz": _now_and_then(1410, 810),
                "temperature_c": _now_and_then(82, 89),
            }
        },
    ),
    "shared-gpu": _Scene(
        compute_s=_now_and_then(0.08, 0.2),
        changes={
            "pid:4100@gpu:0": {"utilization": _now_and_then(0.95, 0.4), "memory_bytes": 14e9},
            "pid:3522@gpu:0": {"utilization": _now_and_then(0, 0.58), "memory_bytes": 12e9},
            "pid:2817@gpu:0": {"utilization": 0, "memory_bytes": 11e9},
        },
    ),
    "memory-leak": _Scene(
        changes={
            "gpu:0": {"memory_bytes": lambda time: 10e9 + 3e8 * time},
            "allocator:0": {
                "memory_bytes": lambda time: 9e9 + 3e8 * time,
                "memory_limit_bytes": 38e9,
            },
        }
    ),
}
_OURS = 4100


def simulate(fault: str) -> Recording:
    scene, random = FAULTS[fault], np.random.default_rng(0)
    devices = tuple(
        _device(name, {**_HEALTHY.get(name, {}), **scene.changes.get(name, {})}, random)
        for name in {**_HEALTHY, **scene.changes}
    )
    steps = _steps(scene, random)
    run = Run("fit", Source(), steps, len(steps), stages=(scene.stage,) if scene.stage else ())
    placement = Placement("TensorFlow", "gpu", (0,), 1)
    return Recording(
        [replace(run, devices=devices, cores=CORES, placement=placement, is_simulated=True)]
    )


def _at(signal: Signal, times: Floats) -> Floats:
    return np.full(len(times), signal(times) if callable(signal) else signal, dtype=float)


def _device(name: str, signals: Mapping[str, Signal], random: np.random.Generator) -> Device:
    metrics = {metric: _at(signal, _TIMES) for metric, signal in signals.items()}
    if "utilization" in metrics:
        noise = random.normal(1, 0.03, len(_TIMES))
        metrics["utilization"] = np.minimum(metrics["utilization"] * noise, 1)
    kind, _, rest = name.partition(":")
    about = About("Simulated", 0, "nvidia") if kind in ("gpu", "allocator") else About()
    if kind == "pid":
        pid, on = rest.split("@")
        kind, about = "client", About("python", on=on, pid=int(pid), is_ours=int(pid) == _OURS)
    return Device(name, kind, _TIMES, np.full(len(_TIMES), SAMPLE_S), metrics, about)


def _steps(scene: _Scene, random: np.random.Generator) -> Steps:
    rows, time = [], 0.0
    while time < SECONDS:
        parts = [_at(signal, np.array([time]))[0] for signal in (scene.wait_s, scene.compute_s)]
        wait, compute = np.array(parts) * random.normal(1, 0.02, 2)
        rows.append((time, wait + compute, wait, compute))
        time += wait + compute
    start, duration, waits, computes = np.array(rows).T
    none, numbers = np.zeros(len(rows)), np.zeros(len(rows), dtype=np.int64)
    times = start, duration, waits, computes, none
    return Steps(*times, none + 128, none, start == 0, numbers, numbers - 1, none + np.nan)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in FAULTS:
        simulate(name).save(FOLDER / f"{name}.uplift", overwrite=True)
