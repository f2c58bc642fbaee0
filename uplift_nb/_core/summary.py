"""Statistics of steps and stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from uplift_nb._core.measurements import Floats, Stage, Steps

# A pause this short is lost in the noise of thread scheduling.
IDLE_GAP_S = 0.01


@dataclass(frozen=True)
class Summary:
    """Figures for the steps after warm-up."""

    count: int = 0
    total_s: float = 0.0
    median_s: float = nan
    p95_s: float = nan
    p99_s: float = nan
    variation: float = nan  # standard deviation over mean
    examples_per_s: float = nan
    input_wait_fraction: float = nan
    compute_fraction: float = nan
    host_fraction: float = nan
    idle_gaps: float = nan
    longest_idle_gap_s: float = nan


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else nan


def known_mean(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else nan


def summarise(steps: Steps) -> Summary:
    steps = steps.where(~steps.warmup)
    if not len(steps):
        return Summary()
    duration = steps.duration_s

    def rate(values: Floats) -> float:
        known = ~np.isnan(values)
        return ratio(values[known].sum(), duration[known].sum())

    idle = duration - steps.compute_s
    idle = idle[~np.isnan(idle + steps.input_wait_s)]
    median, p95, p99 = np.quantile(duration, [0.5, 0.95, 0.99])
    return Summary(
        count=len(steps),
        total_s=float(duration.sum()),
        median_s=float(median),
        p95_s=float(p95),
        p99_s=float(p99),
        variation=ratio(duration.std(), duration.mean()),
        examples_per_s=rate(steps.examples),
        input_wait_fraction=rate(steps.input_wait_s),
        compute_fraction=rate(steps.compute_s),
        host_fraction=rate(steps.host_s),
        idle_gaps=int((idle >= IDLE_GAP_S).sum()) if len(idle) else nan,
        longest_idle_gap_s=float(idle.max()) if len(idle) else nan,
    )


def leads(stages: Sequence[Stage], index: int) -> bool:
    """False for a stage whose figure is that of an earlier stage, fused with it."""
    return stages[index].fused_with in (None, index)


def fused_label(stages: Sequence[Stage], index: int) -> str:
    """The label of all the stages that share this stage's figure."""
    group = stages[index].fused_with
    if group is None:
        return stages[index].label
    return " + ".join(stage.label for stage in stages if stage.fused_with == group)


def stage_shares(stages: Sequence[Stage]) -> list[float]:
    """Each stage's part of the pipeline's time. A fused group counts once in the total."""
    total = np.nansum([s.per_batch_s for i, s in enumerate(stages) if leads(stages, i)])
    return [ratio(stage.per_batch_s, total) for stage in stages]


def busy_per_batch_s(stages: Sequence[Stage]) -> float:
    """How long the pipeline keeps a core busy for each batch."""
    python = [stage for stage in stages if stage.python]
    # A figure that holds Python's time may be mostly waiting, so Python's CPU time replaces it.
    replaced = {stage.fused_with for stage in python}
    others = [
        s for i, s in enumerate(stages) if leads(stages, i) and not (s.python or i in replaced)
    ]
    return float(
        np.nansum([s.python_cpu_per_batch_s for s in python] + [s.per_batch_s for s in others])
    )
