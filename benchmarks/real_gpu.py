"""Checks the kit on a real NVIDIA GPU, and exits with 1 if anything disagrees.

    python benchmarks/real_gpu.py

It trains a compute-bound and an input-bound job with Keras, on the backend that is installed, and
checks both verdicts. During the first it holds our readings against those of nvidia-smi.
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

import uplift_nb

MIB = 2**20
MOST_OF_A_CORE = 0.1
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


def network(width: int) -> Any:
    import keras

    layers = [keras.layers.Conv2D(width, 3, padding="same", activation="relu") for _ in range(6)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((width // 4, width // 4, 3)), *layers, *head])
    model.compile("sgd", "mse")
    return model


def train(model: Any, steps: int, pause_s: float) -> uplift_nb.Recording:
    import keras

    batch = np.ones((64, *model.input_shape[1:]), np.float32), np.ones((64, 1), np.float32)

    class Pictures(keras.utils.PyDataset):
        def __len__(self) -> int:
            return steps

        def __getitem__(self, index: int) -> Any:
            time.sleep(pause_s)
            return batch

    with uplift_nb.record() as recorder:
        model.fit(Pictures(), verbose=0)
    return recorder.snapshot()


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
    parser.add_argument("--seconds", type=float, default=15, help="for each job")
    parser.add_argument("--width", type=int, default=256, help="lower it for a small card")
    options = parser.parse_args()
    if not shutil.which("nvidia-smi"):
        print("This needs an NVIDIA GPU, and nvidia-smi on PATH.", file=sys.stderr)
        return 2
    model = network(options.width)
    step_s = train(model, 20, 0).steps.duration_s[5:].mean()

    theirs: Samples = defaultdict(list)
    stop = threading.Event()
    asking = threading.Thread(target=ask_nvidia_smi, args=(theirs, stop), daemon=True)
    asking.start()
    cpu_s: dict[int, float] = {}
    threading.Thread(target=note_own_threads, args=(cpu_s, stop), daemon=True).start()
    busy = train(model, max(int(options.seconds / step_s), 20), 0)
    stop.set()
    asking.join()
    starved = train(model, max(int(options.seconds / step_s / 4), 20), 4 * step_s)

    results = [*check(busy, "compute", 0.8, 1), *check(starved, "input", 0, 0.5)]
    results += compare(busy, theirs)
    share = sum(cpu_s.values()) / busy.steps.duration_s.sum()
    results.append(share <= MOST_OF_A_CORE)
    print(f"{word(results[-1])} the kit's threads took {share:.1%} of a core")
    print(f"{sum(results)} of {len(results)} checks hold.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
