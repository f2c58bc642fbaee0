"""Sets the kit's verdict on each job beside what is measured without the kit, on a real GPU.

    python benchmarks/gpu/verdicts.py torch|jax [--save FOLDER] [JOB...]

Each job has a process of its own. It is recorded from a cold start. Then, with no recorder, NVML
tells how busy it keeps the GPU, and the clock how much its fix gains.
"""

import argparse
import importlib
import math
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
from labels import CAUSES

import uplift_nb

RECORDED_EPOCHS, TIMED_EPOCHS, MOST_S = 5, 2, 90


def time_training(train: Callable[[int], None]) -> tuple[float, float]:
    """The seconds that it takes, and the GPU's median use meanwhile."""
    pynvml.nvmlInit()
    card, readings, stop = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def poll() -> None:
        while not stop.wait(0.2):
            readings.append(pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100)

    threading.Thread(target=poll, daemon=True).start()
    start = time.perf_counter()
    train(TIMED_EPOCHS)
    stop.set()
    return time.perf_counter() - start, statistics.median(readings or [math.nan])


def judge(job: Any, name: str, folder: Path | None) -> None:
    train = job(False)
    with uplift_nb.record() as recorder:
        train(RECORDED_EPOCHS)
    recording = recorder.snapshot()
    if folder:
        recording.save(folder / f"{name}.uplift", overwrite=True)
    report = uplift_nb.diagnose(recording)
    seconds, use = time_training(train)
    row = f"{name}: {report.cause} ({CAUSES[job]}), {seconds:.3f} s, {use:.0%} busy"
    if CAUSES[job] != "compute":
        fixed = job(True)
        fixed(1)
        estimate = report.findings[0].estimated_speedup if report.findings else None
        row += f", gain {seconds / time_training(fixed)[0]:.2f}x, estimated {estimate}"
    print("ok  " if report.cause == CAUSES[job] else "FAIL", row, flush=True)
    sys.exit(report.cause != CAUSES[job])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the recordings")
    options = parser.parse_intermixed_args()
    module = importlib.import_module(f"{options.framework}_jobs")
    failed = 0
    for job in [getattr(module, name) for name in options.jobs] or CAUSES:
        arguments = job, f"{options.framework}-{job.__name__}", options.save
        # Importing the jobs has touched no GPU, so a forked process can still use one.
        process = multiprocessing.get_context("fork").Process(target=judge, args=arguments)
        process.start()
        process.join(MOST_S)
        process.kill()
        failed += process.exitcode != 0
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
