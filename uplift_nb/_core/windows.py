"""Parts of a run, and several runs as one."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf, nan

import numpy as np

from uplift_nb._core.measurements import Flags, Floats, HostCost, Run, Stage, Steps
from uplift_nb._core.observations import merge_profiles
from uplift_nb._core.past import as_past
from uplift_nb._core.summary import ratio

# The stages' counters are read between steps, so a difference over fewer says little.
FEWEST_STAGE_STEPS = 5


def cut(run: Run, first: int, stop: int | None = None) -> Run:
    """The steps with these numbers. Time between steps is shared out, as it is not kept by step."""
    stop = run.step_count if stop is None else min(stop, run.step_count)
    if first <= run.first_step and stop == run.step_count:
        return replace(run, past=None)
    numbers = np.arange(run.first_step, run.step_count)
    steps, kept = run.steps, (numbers >= first) & (numbers < stop)
    since = steps.start_s[kept].min(initial=inf) if first > run.first_step else -inf
    until = steps.start_s[numbers >= stop].min(initial=inf)
    return replace(
        run,
        steps=steps.where(kept),
        step_count=stop,
        past=None,
        host_costs=tuple(_shared_out(run, index, kept) for index in range(len(run.host_costs))),
        compiles=tuple(event for event in run.compiles if since <= event.time_s < until),
        interference_s=run.interference_s * _share(steps.input_wait_s, ~steps.warmup, kept),
    )


def _share(seconds: Floats, among: Flags, kept: Flags) -> float:
    return float(np.nan_to_num(ratio(np.nansum(seconds[among & kept]), np.nansum(seconds[among]))))


def _shared_out(run: Run, index: int, kept: Flags) -> HostCost:
    steps, cost = run.steps, run.host_costs[index]
    led = ~steps.warmup & (steps.host_cost == index)
    among = led if led.any() else ~steps.warmup
    seconds = steps.input_wait_s if cost.kind == "loader" else steps.host_s
    count = round(cost.steps * _share(np.ones(len(steps)), among, kept))
    return replace(cost, seconds=cost.seconds * _share(seconds, among, kept), steps=max(count, 1))


def stages_between(run: Run, first: int, stop: int) -> tuple[Stage, ...] | None:
    """The stages with the timings of only these steps. None if they were not read in between."""
    marks = run.stage_marks
    inside = [mark for mark in marks if first <= mark.step <= stop]
    if not inside or inside[-1].step - inside[0].step < max(FEWEST_STAGE_STEPS, (stop - first) / 4):
        earlier = [mark for mark in marks if mark.step < first][-1:]
        inside = earlier + inside + [mark for mark in marks if mark.step > stop][:1]
    if not inside or inside[-1].step - inside[0].step < FEWEST_STAGE_STEPS:
        return None
    early, late = inside[0], inside[-1]
    count = min(len(early.seconds), len(late.seconds))
    each = (late.seconds[:count] - np.nan_to_num(early.seconds[:count])) / (late.step - early.step)
    timings = np.maximum(each, 0).reshape(-1, 3).tolist()
    timed = (
        replace(
            stage,
            per_batch_s=own_s,
            per_element_s=stage.per_element_s * ratio(own_s, stage.per_batch_s)
            if stage.per_batch_s > 0
            else stage.per_element_s,
            python_per_batch_s=python_s,
            python_cpu_per_batch_s=cpu_s,
        )
        for stage, (own_s, python_s, cpu_s) in zip(run.stages, timings, strict=False)
    )
    return (*timed, *run.stages[len(timings) :])


def window(run: Run, first: int, stop: int | None = None) -> Run:
    """As `cut`, with the stage timings of those steps, so that the rules can judge them alone."""
    part = cut(run, first, stop)
    stages = stages_between(run, part.first_step, part.step_count) or run.stages
    loaders = {cost.source: cost for cost in part.host_costs if cost.kind == "loader"}

    def sampled(stage: Stage) -> Stage:
        each_s = ratio(loaders[stage.source].seconds, int((~part.steps.warmup).sum()))
        return replace(stage, per_batch_s=each_s, per_element_s=each_s)

    return replace(part, stages=tuple(sampled(s) if s.source in loaders else s for s in stages))


def span(run: Run) -> tuple[float, float]:
    """When it began and ended, or NaN if nothing tells. Of a part, only that part counts."""
    steps = run.steps
    first_s = (run.past.stretches.means if run.past else steps).start_s.min(initial=inf)
    last_s = (steps.start_s + steps.duration_s + steps.closing_s).max(initial=-inf)
    start_s = np.fmin(first_s, nan if run.is_partial else run.start_s)
    end_s = np.fmax(last_s, nan if run.is_cut_short else run.end_s)
    return (float(start_s), float(end_s)) if start_s <= end_s else (nan, nan)


def gap_s(before: Run, run: Run) -> float:
    """From the end of one to the start of the next. Runs on several threads may overlap."""
    return float(np.fmax(span(run)[0] - span(before)[1], 0))


def join_runs(runs: Sequence[Run]) -> Run:
    """One after the other. Stage timings are the last one's, and device samples the latest."""
    if len(runs) == 1:
        return runs[0]
    renumbered, epochs = [], 0
    for run in runs:
        renumbered.append(replace(run, steps=replace(run.steps, epoch=run.steps.epoch + epochs)))
        epochs += int(run.steps.epoch.max(initial=-1)) + 1
    # Steps that are held have to follow those that are summarised.
    held = max((number for number, run in enumerate(runs) if run.past), default=0)
    earlier = [*renumbered[:held], cut_off(renumbered[held])]
    steps, costs = with_costs(renumbered[held:])
    sampled = next((run for run in reversed(runs) if run.devices), runs[-1])
    validations = [run.validation for run in runs if run.validation]
    gaps_s = sum(gap_s(before, run) for before, run in pairwise(runs))
    return replace(
        runs[-1],
        start_s=span(runs[0])[0],
        end_s=span(runs[-1])[1],
        between_s=gaps_s + sum(run.between_s for run in runs),
        compiles=tuple(event for run in runs[held:] for event in run.compiles),
        validation=join_runs(validations) if validations else None,
        profile=merge_profiles(run.profile for run in runs),
        profile_before=merge_profiles(run.profile_before for run in runs),
        devices=sampled.devices,
        cores=sampled.cores,
        pooled=sum(run.pooled for run in runs),
        steps=steps,
        step_count=sum(run.step_count for run in runs),
        past=as_past(earlier) if runs[held].past else None,
        stage_marks=(),
        host_costs=costs,
        validation_steps=sum(run.validation_steps for run in runs),
        validation_s=sum(run.validation_s for run in runs),
        interference_s=sum(run.interference_s for run in runs[held:]),
        unavailable={key: why for run in runs for key, why in run.unavailable.items()},
        reason_codes={key: code for run in runs for key, code in run.reason_codes.items()},
    )


def cut_off(run: Run, stop: int | None = None) -> Run:
    """The run until that step, with its past. By default, nothing but its past."""
    return replace(cut(run, 0, run.first_step if stop is None else stop), past=run.past)


def with_costs(runs: Sequence[Run]) -> tuple[Steps, tuple[HostCost, ...]]:
    """Their steps, which point into one list of host costs. The first run's keep their place."""
    costs: dict[object, HostCost] = {}
    parts = []
    for run in runs:
        keys = [(cost.kind, replace(cost.source, line=None)) for cost in run.host_costs]
        for key, cost in zip(keys, run.host_costs, strict=True):
            before = costs.get(key, replace(cost, seconds=0.0, steps=0))
            costs[key] = replace(
                cost, seconds=before.seconds + cost.seconds, steps=before.steps + cost.steps
            )
        numbers = np.array([*map(list(costs).index, keys), -1], dtype=np.int64)
        parts.append(replace(run.steps, host_cost=numbers[run.steps.host_cost]))
    return Steps.join(parts), tuple(costs.values())
