"""Statistics of steps and stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from uplift_nb._core.measurements import Floats, OldSteps, Run, Stage, Steps
from uplift_nb._core.past import IDLE_GAP_S, idle_s, quantiles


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


def known_median(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else nan


def summarise(steps: Steps, pasts: Sequence[OldSteps] = ()) -> Summary:
    steps = rows = steps.where(~steps.warmup)
    idle, ones = idle_s(steps), np.ones(len(steps), dtype=np.int64)
    count = ones
    if pasts:
        old = [past.stretches for past in pasts]
        rows = Steps.join([steps, *(part.means.where(~part.means.warmup) for part in old)])
        count = np.concatenate([ones, *(part.count[~part.means.warmup] for part in old)])
    if not len(rows):
        return Summary()
    seconds, number = rows.duration_s * count, int(count.sum())

    def rate(values: Floats) -> float:
        known = ~np.isnan(values)
        return ratio((values * count)[known].sum(), seconds[known].sum())

    median, p95, p99 = quantiles(
        np.concatenate([steps.duration_s, *(past.class_s for past in pasts)]),
        np.concatenate([ones, *(past.class_count for past in pasts)]),
        [0.5, 0.95, 0.99],
    )
    mean_s = seconds.sum() / number
    spread = np.square(steps.duration_s - mean_s).sum()
    if pasts:
        old_s, old_count = seconds[len(steps) :].sum(), number - len(steps)
        spread += sum(past.squares for past in pasts) - 2 * mean_s * old_s + old_count * mean_s**2
    gaps = [idle.max() if len(idle) else nan, *(past.longest_idle_gap_s for past in pasts)]
    longest_gap_s = float(np.fmax.reduce(gaps))
    return Summary(
        count=number,
        total_s=float(seconds.sum()),
        median_s=float(median),
        p95_s=float(p95),
        p99_s=float(p99),
        variation=ratio(np.sqrt(max(spread, 0.0) / number), mean_s),
        examples_per_s=rate(rows.examples),
        input_wait_fraction=rate(rows.input_wait_s),
        compute_fraction=rate(rows.compute_s),
        host_fraction=rate(rows.host_s),
        idle_gaps=nan
        if np.isnan(longest_gap_s)
        else int((idle >= IDLE_GAP_S).sum()) + sum(past.idle_gaps for past in pasts),
        longest_idle_gap_s=longest_gap_s,
    )


def summarise_runs(runs: Sequence[Run]) -> Summary:
    """With the steps that are no longer held."""
    return summarise(Steps.join([run.steps for run in runs]), [r.past for r in runs if r.past])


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


def slowest_stage_s(stages: Sequence[Stage]) -> float:
    """What it needs for a batch, or NaN if none was timed."""
    each = (
        np.fmax(stage.per_batch_s, stage.python_per_batch_s) / np.fmax(stage.parallelism, 1)
        for stage in stages
    )
    return float(np.fmax.reduce([nan, *each]))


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
