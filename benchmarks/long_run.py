"""Measures what the kit holds, and what a frame costs, as a run grows.

    python benchmarks/long_run.py [--steps N] [--step-s S] [--cards N] [--cores N]

The steps and the samples are made up, and go through the real log, rules and panel. The default is
ten million steps of 60 ms, which is a week. Frames of a young run and of it are timed in turns.
"""

import argparse
import gc
import tempfile
import time
from math import nan
from pathlib import Path

import numpy as np
import psutil

import uplift_nb
from uplift_nb._api import process
from uplift_nb._core.hardware import METRICS, About
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frontends.notebook.outputs import bundle
from uplift_nb._frontends.widgets.charts import ChartRow
from uplift_nb._recorder.ageing import age
from uplift_nb._recorder.devices import Reading
from uplift_nb._recorder.log import RunLog
from uplift_nb._views import html
from uplift_nb._views.report import Report

STEPS_A_SAMPLE, MOST_SAMPLES, ROUNDS = 8, 20_000, 60


def simulated(steps: int, options: argparse.Namespace) -> process.Runs:
    runs, log = process.Runs(), RunLog("fit", Source("train", "train.py", 1))
    log.age = age
    runs.add_run(log)
    owner, random = log.owner("callback", Source("Progress")), np.random.default_rng(0)
    devices = [("gpu", options.cards), ("core", options.cores), ("cpu", 1), ("process", 1)]
    readings = [
        Reading(f"{kind}:{n}", kind, dict.fromkeys(METRICS[kind][:3], 0.9), About(ordinal=n))
        for kind, count in devices
        for n in range(count)
    ]
    each, now = max(STEPS_A_SAMPLE, steps // MOST_SAMPLES), time.perf_counter()
    for _ in range(steps // each):
        before = now
        for seconds in (options.step_s * random.lognormal(0, 0.05, each)).tolist():
            start, done, now = now, now + seconds, now + seconds + 1e-4
            log.host_times.fromlist([done, owner, 1e-4])
            log.append([start, now, 0.0, start, start, done, seconds, 32, 1, 0, *[nan] * 8])
        log.devices.add(now, now - before, readings)
    return runs


def frame_s(runs: process.Runs, panel: ChartRow) -> float:
    start = time.thread_time()
    page = Report(judge([runs.live()]))._live_page()
    html.headline(page)
    panel.show(page)
    return time.thread_time() - start


def peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--step-s", type=float, default=0.06)
    parser.add_argument("--cards", type=int, default=8)
    parser.add_argument("--cores", type=int, default=128)
    options = parser.parse_args()
    panels, young = (ChartRow(), ChartRow()), simulated(1000, options)
    frame_s(young, panels[0])
    gc.collect()
    before = psutil.Process().memory_info().rss
    old = simulated(options.steps, options)
    held, peak = psutil.Process().memory_info().rss - before, peak_bytes() - before
    output = bundle(uplift_nb.diagnose(old.recording())._page())
    print(
        f"Memory after {old.logs[0].batches:,} steps: {held / 1e6:.0f} MB, at most "
        f"{peak / 1e6:.0f}, and {(peak_bytes() - before) / 1e6:.0f} during the verdict (target 100)"
    )
    rounds = np.array([(frame_s(young, panels[0]), frame_s(old, panels[1])) for _ in range(ROUNDS)])
    low, ratio, high = np.quantile(rounds[:, 1] / rounds[:, 0], [0.25, 0.5, 0.75])
    young_ms = np.median(rounds[:, 0]) * 1e3
    print(
        f"A frame: {ratio:.2f} ({low:.2f} to {high:.2f}) times the {young_ms:.0f} ms at step 1,000"
    )
    print(
        f"The verdict in the notebook: {sum(map(len, output.values())) / 1e3:.0f} kB (target 200)"
    )
    with tempfile.TemporaryDirectory() as folder:
        old.recording().save(Path(folder, "run"))
        print(f"Saved: {Path(folder, 'run').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
