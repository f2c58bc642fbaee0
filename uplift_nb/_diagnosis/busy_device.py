"""Tells how long a GPU can have waited for the host, whichever line the host was on."""

from math import nan

from uplift_nb._core import usage
from uplift_nb._core.hardware import READING_S
from uplift_nb._core.measurements import Run
from uplift_nb._diagnosis import neighbours

# A reading of the GPU's use may be off by this much.
LEEWAY = 0.1


def measure_idle_share(run: Run) -> float:
    """Of the steps after warm-up. NaN unless all of the GPU's work is known to be this run's."""
    cards = usage.in_use(run) if run.placement and run.placement.kind == "gpu" else []
    if run.steps.duration_s[~run.steps.warmup].sum() < READING_S["gpu"]:
        return nan
    if not all(neighbours.is_alone(run, card) for card in cards):
        return nan
    return 1 - usage.accelerator_use(run, cards)
