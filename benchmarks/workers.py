"""Measures the verdict and the page for a simulated cluster, and what a graph's markers cost.

    python benchmarks/workers.py [--workers 256] [--gpus 8] [--steps 2000]

Times are this process's CPU time, the least of three rounds.
"""

import argparse
import sys
import time
from pathlib import Path

import uplift_nb
from uplift_nb._core.cluster import Cluster

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "distributed"))
import made_up_workers

MARKERS = 10


def cpu_s(work, times=1):
    rounds = []
    for _ in range(3):
        start = time.process_time()
        for _ in range(times):
            work()
        rounds.append((time.process_time() - start) / times)
    return min(rounds)


def cluster(count, gpus, steps):
    runs = made_up_workers.workers(count, steps, more={(count // 3, "input"): 0.1}, gpus=gpus)
    recording = uplift_nb.Recording(runs, None, Cluster(count))
    report = uplift_nb.diagnose(recording)
    print(f"{count} simulated workers of {gpus} GPUs, {steps:,} steps: {report.cause}")
    print(f"verdict {cpu_s(lambda: uplift_nb.diagnose(recording)):.2f} s")
    print(f"page {cpu_s(report._repr_html_):.2f} s, {len(report._repr_html_()) / 1e3:.0f} kB")


def markers():
    import tensorflow as tf

    from uplift_nb._frameworks.tensorflow import markers

    def chain(is_marked):
        def step(x):
            for _ in range(MARKERS):
                y = tf.sin(x)
                x = markers.mark_collective(x, y, 0, "CPU:0") if is_marked else y
            return x

        function, given = tf.function(step), tf.ones(8)
        return cpu_s(lambda: function(given), 500)

    print(f"a collective's marker {(chain(True) - chain(False)) / MARKERS * 1e6:.0f} µs")
    print(f"reading the totals after a call {cpu_s(markers.Reader().take, 500) * 1e6:.0f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, usual in (("workers", 256), ("gpus", 8), ("steps", 2000)):
        parser.add_argument(f"--{name}", type=int, default=usual)
    options = parser.parse_args()
    cluster(options.workers, options.gpus, options.steps)
    markers()
