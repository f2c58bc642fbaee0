"""Checks the kit on a real NVIDIA GPU, and exits with 1 if anything disagrees.

    python benchmarks/real_gpu.py [keras|torch|jax]

It trains a compute-bound and an input-bound job, and checks both verdicts. During the first it
holds our readings against those of nvidia-smi, and our steps against the clock. Keras uses the
backend that is installed. A run takes one framework, since each keeps the GPU's memory for itself.
"""

import argparse
import csv
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from typing import Any

import numpy as np
import psutil
from real_gpu_jobs import JOBS, TorchJob

import uplift_nb

MIB = 2**20
MOST_OF_A_CORE = 0.1
LEEWAY = 0.15  # a GPU's clock falls as it warms up
FEWEST_STEPS = 20
# For each of our columns: nvidia-smi's field, its scale, and how far the two medians may differ.
FIELDS = {
    "utilization": ("utilization.gpu", 0.01, 0.1),
    "memory_bytes": ("memory.used", MIB, 700 * MIB),  # older drivers count their own reserve
    "memory_limit_bytes": ("memory.total", MIB, MIB),
    "temperature_c": ("temperature.gpu", 1, 4),
    "power_w": ("power.draw", 1, 40),
    "power_limit_w": ("enforced.power.limit", 1, 1),
    "clock_mhz": ("clocks.sm", 1, 100),
    "max_clock_mhz": ("clocks.max.sm", 1, 1),
    "memory_clock_mhz": ("clocks.mem", 1, 100),
    "pcie_generation": ("pcie.link.gen.current", 1, 0),
    "pcie_max_generation": ("pcie.link.gen.max", 1, 0),
    "pcie_width": ("pcie.link.width.current", 1, 0),
    "pcie_max_width": ("pcie.link.width.max", 1, 0),
}
Samples = dict[tuple[str, str], list[float]]


def ask_nvidia_smi(samples: Samples, stop: threading.Event) -> None:
    query = ",".join(["index", *(field for field, _, _ in FIELDS.values())])
    command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
    while not stop.wait(0.5):
        for index, *words in csv.reader(subprocess.check_output(command, text=True).splitlines()):
            for (column, (_, scale, _)), word in zip(FIELDS.items(), words, strict=True):
                if word.strip()[:1].isdigit():
                    samples[f"gpu:{index}", column].append(float(word) * scale)


def compare(recording: uplift_nb.Recording, theirs: Samples) -> list[bool]:
    ours = recording.devices[recording.devices.device.str.startswith("gpu:")].groupby("device")
    results = [len(ours) > 0]
    for name, medians in ours[list(FIELDS)].median().iterrows():
        for column, (_, _, leeway) in FIELDS.items():
            other = statistics.median(theirs[name, column] or [np.nan])
            agree = (
                abs(medians[column] - other) <= leeway or np.isnan([medians[column], other]).all()
            )
            print(f"{word(agree)} {name} {column}: {medians[column]:,.6g}, nvidia-smi {other:,.6g}")
            results.append(bool(agree))
    return results


def word(holds: object) -> str:
    return "ok  " if holds else "FAIL"


def record(job: Any, steps: int, pause_s: float) -> uplift_nb.Recording:
    with uplift_nb.record() as recorder:
        job.train(steps, pause_s)
    return recorder.snapshot()


def time_step(job: Any, steps: int) -> float:
    """Without the kit, and to the end of the GPU's work."""
    start = time.perf_counter()
    job.train(steps, 0)
    return (time.perf_counter() - start) / steps


def check_steps(recording: uplift_nb.Recording, job: Any, steps: int, step_s: float) -> list[bool]:
    """A step that is timed to its launch, and not to its end, would come out far too short."""
    [run] = recording._runs
    place, median_s = run.placement and run.placement.kind, recording.steps.duration_s.median()
    checks = {
        f"{run.step_count} steps are recorded, of {steps}": run.step_count == steps,
        f"the model is on the {place}": place == "gpu",
    }
    # Each of our figures, and the true one.
    pairs = {"seconds in a step": (median_s, step_s)}
    if isinstance(job, TorchJob):
        pairs["seconds in a step's phases"] = sum(run.phases.values()), step_s
    if peak_bytes := job.peak_bytes():
        allocators = recording.devices[recording.devices.device.str.startswith("allocator:")]
        pairs["bytes at the allocator's peak"] = allocators.peak_bytes.max(), peak_bytes
    for name, (ours, true) in pairs.items():
        checks[f"{name}: {ours:.4g}, and {true:.4g} in truth"] = abs(ours / true - 1) <= LEEWAY
    for text, holds in checks.items():
        print(word(holds), text)
    return [bool(holds) for holds in checks.values()]


def check(recording: uplift_nb.Recording, cause: str, lowest: float, highest: float) -> list[bool]:
    """With several cards, leaving the others idle is a finding too, and a true one."""
    report = uplift_nb.diagnose(recording)
    problems = [
        f for f in report.findings if f.severity == "problem" and f.id != "idle-accelerators"
    ]
    found = problems[0].cause if problems else report.cause.replace("configuration", "compute")
    cards = recording.devices[recording.devices.device.str.startswith("gpu:")]
    use = cards.groupby("device").utilization.median().max()
    results = [found == cause, bool(np.isnan(use) or lowest <= use <= highest)]
    print(f"{word(results[0])} the verdict is {found}, and should be {cause}")
    print(f"{word(results[1])} the GPU is {use:.0%} busy\n\n{report}\n")
    return results


def note_own_threads(cpu_s: dict[int, float], stop: threading.Event) -> None:
    """A thread that spins while it waits for the GPU would show here."""
    while not stop.wait(0.5):
        ours = {t.native_id for t in threading.enumerate() if t.name.startswith("uplift-")}
        for thread in psutil.Process().threads():
            if thread.id in ours:
                cpu_s[thread.id] = thread.user_time + thread.system_time


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=JOBS, default="keras")
    parser.add_argument("--seconds", type=float, default=15, help="for each job")
    parser.add_argument("--width", type=int, default=256, help="lower it for a small card")
    options = parser.parse_args()
    if not shutil.which("nvidia-smi"):
        print("This needs an NVIDIA GPU, and nvidia-smi on PATH.", file=sys.stderr)
        return 2
    job = JOBS[options.framework](options.width)
    job.train(3, 0)  # compiles
    steps = max(int(options.seconds / time_step(job, FEWEST_STEPS)), FEWEST_STEPS)
    step_s = time_step(job, steps)

    theirs: Samples = defaultdict(list)
    stop = threading.Event()
    asking = threading.Thread(target=ask_nvidia_smi, args=(theirs, stop), daemon=True)
    asking.start()
    cpu_s: dict[int, float] = {}
    threading.Thread(target=note_own_threads, args=(cpu_s, stop), daemon=True).start()
    busy = record(job, steps, 0)
    stop.set()
    asking.join()
    starved = record(job, max(steps // 4, FEWEST_STEPS), 4 * step_s)

    results = [*check(busy, "compute", 0.8, 1), *check(starved, "input", 0, 0.5)]
    results += [*compare(busy, theirs), *check_steps(busy, job, steps, step_s)]
    share = sum(cpu_s.values()) / busy.steps.duration_s.sum()
    results.append(share <= MOST_OF_A_CORE)
    print(f"{word(results[-1])} the kit's threads took {share:.1%} of a core")
    print(f"{sum(results)} of {len(results)} checks hold.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
