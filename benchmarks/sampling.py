"""Measures what sampling 8 GPUs costs, as a part of one core.

    python benchmarks/sampling.py [--seconds 30] [--rounds 3]

The cards are simulated, under the real pynvml, and each has GPM counters, 18 NVLinks and three
processes. A real driver's own time is not in the figure. Each round runs every arm once.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from math import inf
from pathlib import Path

import pynvml

from uplift_nb._recorder.devices import DeviceLog
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.sampling import Sampling
from uplift_nb._samplers import open_gpus, open_host

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "hardware")]
import nvidia_driver  # noqa: E402

ARMS = {"nothing": None, "8 GPUs": open_gpus, "the host": open_host}
# The first seconds include opening the devices, and are sampled more often.
YOUNG_S = 5.0


def simulate(folder: str) -> None:
    driver = nvidia_driver.Driver(nvidia_driver.build(folder))
    pynvml.nvmlLib = driver.library
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    for _ in range(8):
        card = driver.add(**nvidia_driver.GPM, **nvidia_driver.NVLINK | {"links": 18})
        for slot in (1, 2):
            driver.process(card, slot, 2**22 + slot, 1e9, 10)


def measure(opener: object, seconds: float) -> tuple[float, float, float]:
    """The part of a core while young and afterwards, and the seconds between two samples."""
    log = DeviceLog()
    sampling = Sampling(log, {}, Faults())
    marks = [(time.process_time(), time.perf_counter())]
    if opener:
        sampling.open("benchmark", opener)
    for pause_s in (YOUNG_S, seconds):
        time.sleep(pause_s)
        marks.append((time.process_time(), time.perf_counter()))
    sampling.stop()
    young, later = ((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(marks))
    devices = log.series(marks[1][1], inf)
    return young, later, devices[0].span_s[devices[0].time_s > 0].mean() if devices else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        simulate(folder)
        open_gpus({}), open_host({})  # importing is not sampling
        rounds = [
            [measure(o, options.seconds) for o in ARMS.values()] for _ in range(options.rounds)
        ]
    print("Arm             Young  Afterwards  Worst round  Interval")
    for name, results in zip(ARMS, zip(*rounds, strict=True), strict=True):
        young, later, interval_s = map(statistics.median, zip(*results, strict=True))
        worst = max(result[1] for result in results)
        print(f"{name:10}{young:11.2%}{later:12.2%}{worst:13.2%}{interval_s:9.1f}s")


if __name__ == "__main__":
    main()
