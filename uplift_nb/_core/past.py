"""Summarises old steps in a fixed space. Totals stay exact, and so do the longest steps."""

from collections.abc import Sequence
from dataclasses import replace
from math import nan
from typing import Any

import numpy as np

from uplift_nb._core.measurements import Floats, Ints, OldSteps, Run, StepBins, Steps
from uplift_nb._core.resampling import merge_neighbours

MOST_STRETCHES = 1024
# A step is kept by itself if it took this many times as long as the usual one.
SPIKE_FACTOR = 3.0
# Durations are tallied in classes of this relative width, which is what a quantile can be off by.
CLASS_WIDTH = 0.01
SHORTEST_S = 1e-9
# A pause this short is lost in the noise of thread scheduling.
IDLE_GAP_S = 0.01


def idle_s(steps: Steps) -> Floats:
    """How long the model stood still, in each step where that is known."""
    idle = steps.duration_s - steps.compute_s
    return idle[~np.isnan(idle + steps.input_wait_s)]


def whole(run: Run) -> StepBins:
    """All of a run, with a row for each step that is still held."""
    names = tuple(cost.source.function or cost.source.place for cost in run.host_costs)
    numbers = np.arange(run.first_step, run.step_count, dtype=np.int64)
    steps, ones = run.steps, np.ones_like(numbers)
    latest = StepBins(
        steps, numbers, ones, steps.duration_s, ones * (steps.input_wait_s > 0), names
    )
    return _joined([run.past.stretches, latest]) if run.past else latest


def as_past(runs: Sequence[Run], most: int = MOST_STRETCHES) -> OldSteps:
    """All the steps of these runs, as if they were one. Half as many spikes as `most` are kept."""
    parts, before = [], 0
    for run in runs:
        part = whole(run)
        parts.append(replace(part, first=part.first + before))
        before += run.step_count
    pasts = [run.past for run in runs if run.past]
    steps = Steps.join([run.steps for run in runs])
    steps = steps.where(~steps.warmup)
    idle = idle_s(steps)

    classes = np.round(np.log(np.maximum(steps.duration_s, SHORTEST_S)) / CLASS_WIDTH)
    lengths = np.concatenate([np.exp(classes * CLASS_WIDTH), *(p.class_s for p in pasts)])
    class_s, which = np.unique(lengths, return_inverse=True)
    amounts = np.concatenate([np.ones(len(steps)), *(p.class_count for p in pasts)])
    return OldSteps(
        _compressed(_joined(parts), most),
        class_s,
        np.bincount(which, amounts, len(class_s)).astype(np.int64),
        float(np.square(steps.duration_s).sum() + sum(p.squares for p in pasts)),
        int((idle >= IDLE_GAP_S).sum()) + sum(p.idle_gaps for p in pasts),
        float(np.fmax.reduce([nan, *np.sort(idle)[-1:], *(p.longest_idle_gap_s for p in pasts)])),
    )


def quantiles(values: Floats, counts: Ints, shares: Sequence[float]) -> Floats:
    """Of values that each occur several times."""
    order = np.argsort(values)
    ends = np.cumsum(counts[order])
    ranks = np.asarray(shares) * (ends[-1] - 1)
    low, high = (
        values[order][np.searchsorted(ends, rank, side="right")]
        for rank in (np.floor(ranks), np.ceil(ranks))
    )
    return np.asarray(low + (high - low) * (ranks % 1))


def _joined(parts: Sequence[StepBins]) -> StepBins:
    names = list(dict.fromkeys(name for part in parts for name in part.host_functions))
    means = []
    for part in parts:
        numbers = np.array([*map(names.index, part.host_functions), -1], dtype=np.int64)
        means.append(replace(part.means, host_cost=numbers[part.means.host_cost]))
    return StepBins(
        Steps.join(means),
        np.concatenate([part.first for part in parts]),
        np.concatenate([part.count for part in parts]),
        np.concatenate([part.longest_s for part in parts]),
        np.concatenate([part.waiting_count for part in parts]),
        tuple(names),
    )


def _compressed(rows: StepBins, most: int) -> StepBins:
    """A stretch is a power of two long, so that those of an earlier call fit inside it."""
    means, count = rows.means, rows.count
    if len(count) <= most:
        return rows
    length = 2 ** int(np.ceil(np.log2(max((rows.first[-1] + count[-1]) / most, 1))))
    group = 2 * (rows.first // length) + means.warmup
    usual_s = quantiles(means.duration_s, count, [0.5])[0]
    spikes = np.flatnonzero((count == 1) & (means.duration_s > SPIKE_FACTOR * usual_s))
    spikes = spikes[np.argsort(-means.duration_s[spikes])[: most // 2]]
    group[spikes] = -1 - np.arange(len(spikes))

    _, leaders, which = np.unique(group, return_index=True, return_inverse=True)
    # Groups stand in the order of their first rows, and the rows of each are brought together.
    order = np.argsort(leaders[which], kind="stable")
    firsts = np.flatnonzero(order == leaders[which][order])
    leaders, totals = order[firsts], np.add.reduceat(count[order], firsts)
    merged: dict[str, Any] = {
        name: merge_neighbours(values[order], count[order], firsts)
        for name, values in vars(means).items()
        if values.dtype == np.float64 and name != "start_s"
    }
    merged["host_cost"] = np.where(totals == 1, means.host_cost[leaders], -1)
    return StepBins(
        replace(means.where(leaders), **merged),
        rows.first[leaders],
        totals,
        np.maximum.reduceat(rows.longest_s[order], firsts),
        np.add.reduceat(rows.waiting_count[order], firsts),
        rows.host_functions,
    )
