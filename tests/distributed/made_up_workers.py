"""Simulated workers that train in step: each step lasts until the slowest has done its own work."""

import numpy as np

from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import About, Device, Placement
from uplift_nb._core.measurements import Run, Setting, Steps
from uplift_nb._core.source import Source

BATCH = 32
_CARD = {
    **{"memory_bytes": 30e9, "memory_limit_bytes": 40e9, "temperature_c": 66},
    **{"temperature_limit_c": 89, "power_w": 330, "power_limit_w": 400},
    **{"clock_mhz": 1410, "max_clock_mhz": 1410, "throttled_heat": 0},
}
HOT = {"temperature_c": 89, "clock_mhz": 700, "throttled_heat": 1}


def workers(
    count=3, steps=60, *, more=None, exchange_s=0.01, noise=0.03, gpus=0, cards=None, seed=0
):
    """`more` adds seconds, for all steps or for each, by (worker, part). `cards` is by worker."""
    random = np.random.default_rng(seed)
    usual_s = {"input": 0.001, "host": 0.002, "compute": 0.1}
    parts = {p: s * random.lognormal(0, noise, (count, steps)) for p, s in usual_s.items()}
    for (index, part), seconds in (more or {}).items():
        parts[part][index] += seconds
    local = sum(parts.values())
    duration = local.max(axis=0) + exchange_s
    numbers, runs = np.arange(steps), []
    for index in range(count):
        sync = duration - local[index]
        # Each clock has a zero of its own.
        start = random.uniform(0, 50) + np.cumsum(duration) - duration
        times = parts["input"][index], parts["compute"][index] + sync, parts["host"][index]
        columns = np.full(steps, float(BATCH)), 0 * sync, numbers == 0, 0 * numbers, 0 * numbers - 1
        use = parts["compute"][index].mean() / duration.mean()
        span = start[0], start[-1], (cards or {}).get(index, {})
        runs.append(
            Run(
                "loop",
                Source(),
                Steps(start, duration, *times, *columns, sync),
                steps,
                framework="TensorFlow",
                devices=tuple(_card(n, use * random.uniform(0.9, 1), *span) for n in range(gpus)),
                placement=Placement("TensorFlow", "gpu", (*range(gpus),), gpus) if gpus else None,
                is_simulated=True,
                setting=Setting(1.7e9 + random.uniform(0, 1e4), f"node-{index}"),
                worker=Worker(index, count),
            )
        )
    return runs


def _card(number, use, start_s, end_s, changes):
    times, span_s = np.linspace(start_s, end_s, 40, retstep=True)
    figures = {**_CARD, "utilization": use, **changes}
    metrics = {name: np.full(len(times), float(value)) for name, value in figures.items()}
    about = About("Simulated", number, "nvidia")
    return Device(f"gpu:{number}", "gpu", times, np.full(len(times), span_s), metrics, about)
