"""Turns the raw log of a run into an immutable `Run`."""

from dataclasses import astuple, replace
from math import inf, nan

import numpy as np

from uplift_nb._core.compiles import recurring, steps_of
from uplift_nb._core.measurements import (
    Compile,
    Flags,
    Floats,
    HostCost,
    Run,
    Setting,
    Stage,
    Steps,
    Work,
)
from uplift_nb._core.observations import CodeProfile
from uplift_nb._core.privacy import anonymise
from uplift_nb._core.reasons import codes_of
from uplift_nb._core.slimming import FEWEST_STEPS, slim
from uplift_nb._core.summary import known_mean, known_median
from uplift_nb._core.windows import cut
from uplift_nb._recorder.graph_wait import wait_from_gaps
from uplift_nb._recorder.host_costs import attribute, inside
from uplift_nb._recorder.line_timer import share_out
from uplift_nb._recorder.log import Rows, RunLog, stage_mark, table
from uplift_nb._recorder.setting import setting
from uplift_nb._recorder.split import completion_times, split, summarise_fetches

# A call that is only suspected of compiling must compute this many times longer than the median.
SUSPECT_FACTOR = 5
VALIDATION_BYTES = 200_000
# Stages that cost next to nothing, so that Python's time is all there is to wait for beside them.
_CHEAP_KINDS = {"source", "batch", "repeat", "take", "skip", "shard", "zip", "enumerate"}

_NO_FETCH = "the batches do not come from an iterator or a loader that could be seen"
_NO_GAPS = (
    "the step fetches inside its graph, and the framework gave no timings for that "
    "(it gives none with autotuning off, or for a distributed step that was traced "
    "before recording began)"
)


def assemble(
    log: RunLog, origin: float, last: int | None = None, *, until_row: int | None = None
) -> Run:
    """Times count from `origin`. With `last`, only that many of the latest calls are read."""
    first_row, rows, past = log.rows(last, until_row)
    step_count = int(rows.first_fetch[-1] + rows.batches[-1]) if len(rows.start) else 0
    marks, batches = log.stage_marks[:], log.batches
    stages = log.input_probe.stages(batches) if log.input_probe else []
    validations = _read_validations(log, rows, last)
    buffered = log.input_probe.buffered_bytes() if log.input_probe else None
    # A loop stays open until its cell ends, long after its last step perhaps.
    is_overdue = log.kind == "loop" and not (log.open or log.out_of_memory)
    until = rows.end[-1] + 0.5 if is_overdue and len(rows.end) else inf
    sampling = log.sampling
    unavailable = {
        **(log.input_probe.unavailable if log.input_probe else {}),
        **log.facts.unavailable,
        **log.facts.turned_off,
        **(sampling.silent() if sampling else {}),
    }
    run = Run(
        kind=log.kind,
        source=log.source,
        steps=Steps.join([]),
        step_count=step_count,
        framework=log.facts.framework
        or (log.facts.placement.framework if log.facts.placement else ""),
        is_distributed=log.facts.is_distributed,
        step_source=log.facts.step_source,
        batches_per_call=log.facts.batches_per_call,
        stages=tuple(replace(s, active_until_s=s.active_until_s - origin) for s in stages),
        stage_marks=(*(m for m in marks if m.step < batches), stage_mark(batches, stages)),
        overlaps_input=bool(log.input_probe and log.input_probe.overlaps),
        buffered_bytes=buffered and (buffered[0] - origin, buffered[1]),
        eager=log.facts.eager,
        gil_wait_s=known_mean(np.array(log.gil_waits.copy())),
        devices=log.devices.series(origin, until, rows.start[0] if last and first_row else -inf),
        cores=log.devices.cores(),
        placement=log.facts.placement,
        worker=log.facts.worker,
        setting=setting(log.unix_s + origin),
        out_of_memory=log.out_of_memory,
        validation_steps=log.validation.batches if log.validation else 0,
        validation=None if until_row else _validation(log.validation, origin, last),
        start_s=log.start - origin,
        end_s=float(np.fmax.reduce([log.end, *validations[-1:, 1]])) - origin,
        profile_before=log.profiler_before.read(),
        stall=None if log.open else log.stall,
        options=log.facts.options,
        compiled_at=log.facts.compiled_at,
        step_parts=tuple(part for read in log.facts.step_parts[:] for part in read(batches)),
        phases=log.facts.phases(),
        is_step_opaque=log.facts.is_step_opaque or not log.facts.is_splittable,
        validation_s=float(np.diff(validations).sum()),
        ended_by=log.ended_by,
        trials=tuple(log.trials),
        unavailable={what: anonymise(str(why)) for what, why in unavailable.items()},
        reason_codes=codes_of(unavailable),
    )
    if step_count:
        run = _with_steps(run, log, first_row, rows, validations, origin, last)
    else:
        run = replace(run, profile=_profile(log, 0.0))
    if past is None or last:
        return run
    old = past.stretches
    means = replace(old.means, start_s=old.means.start_s - origin)
    past = replace(past, stretches=replace(old, means=means))
    return replace(cut(run, int(old.count.sum())), past=past)


def _profile(log: RunLog, gap_s: float) -> CodeProfile:
    """`gap_s` is the mean time between two steps."""
    probes = [each.input_probe for each in (log, log.validation) if each and each.input_probe]
    traced = [timings for probe in probes for timings in probe.traced_lines()]
    profile = log.profiler.read([*traced, share_out(log.traced_gap, log.calls, log.calls * gap_s)])
    found = [line for probe in probes for line in probe.hot_lines()]
    known = {line.source for line in found}
    return replace(profile, lines=(*(x for x in profile.lines if x.source not in known), *found))


def _read_validations(log: RunLog, rows: Rows, last: int | None) -> Floats:
    """A loop's pass lasts until the device has done its last call, or else until the next step."""
    spans, inner = table(log.validations, 2), log.validation
    if not (log.kind == "loop" and inner and inner.calls and inner.completions):
        return spans
    calls = inner.rows(last)[1]
    done, _ = _find_completions(inner, calls)
    latest = np.searchsorted(calls.start, spans[:, 1], side="left") - 1
    next_step = np.append(rows.start, inf)[np.searchsorted(rows.start, spans[:, 0], side="right")]
    until = np.minimum(np.where(latest >= 0, done[latest], -inf), next_step)
    return np.column_stack([spans[:, 0], np.maximum(spans[:, 1], until)])


def _validation(log: RunLog | None, origin: float, last: int | None) -> Run | None:
    """It is written with every update of a file, so it holds few steps, and summarises the rest."""
    if log is None or not log.calls:
        return None
    run = slim(assemble(log, origin, last and min(last, FEWEST_STEPS)), VALIDATION_BYTES)
    compiles = (replace(e, time_s=e.time_s - origin) for e in log.compiles[:] if not e.suspected)
    return replace(run, compiles=tuple(compiles), validation_s=0.0, end_s=nan, setting=Setting())


def _with_steps(
    run: Run,
    log: RunLog,
    first_row: int,
    rows: Rows,
    validations: Floats,
    origin: float,
    last: int | None,
) -> Run:
    in_graph = bool(np.isfinite(rows.iterator).all())
    lower_bound = False
    if in_graph:
        rows, lower_bound = _with_graph_fetches(run, log, rows)

    done, is_queued = _find_completions(log, rows)
    closings = table(log.closings, 2)
    closings = closings[~inside(closings[:, 0], validations)]
    closing_s = _seconds_by_row(closings, rows)
    queued_s = _queued_by_row(validations, rows, done)
    validating_s = np.maximum(_seconds_by_row(validations, rows) - queued_s, 0)
    parts = split(rows, done, validating_s + closing_s, is_queued=is_queued)

    compiles = _confirmed(log, rows, parts.compute_s)
    warmup = _warmup(compiles, rows, first_row)
    ignored = np.concatenate([validations, closings, [[max(rows.end[-1], parts.done[-1]), inf]]])
    if is_queued:
        ignored = np.concatenate([ignored, np.column_stack([rows.work_start, parts.done])])
    host = attribute(log, rows.start, parts.host_s, ~warmup, ignored[ignored[:, 0].argsort()], last)

    duration = parts.input_wait_s + parts.compute_s + parts.host_s
    wait = parts.input_wait_s + host.loader_s
    compute = parts.compute_s + host.model_s
    host_s = np.maximum(parts.host_s - host.loader_s - host.model_s, 0)
    unavailable = dict(run.unavailable)
    if not log.facts.is_splittable:
        wait, compute, host_s = np.full((3, len(duration)), nan)
    elif np.isnan(rows.fetch_s).all() and not host.loader_s.any():
        wait = np.full(len(duration), nan)
        if in_graph or not log.is_loop:
            compute = wait
        unavailable["input_wait"] = _NO_GAPS if in_graph or not log.is_loop else _NO_FETCH

    # A call that trained on several batches becomes that many equal steps.
    batches = rows.batches.astype(int)
    row = np.repeat(np.arange(len(batches)), batches)
    position = np.arange(len(row)) - np.repeat(np.cumsum(batches) - batches, batches)
    steps = Steps(
        parts.start[row] - origin + position * (duration / batches)[row],
        *((column / batches)[row] for column in (duration, wait, compute, host_s, rows.examples)),
        closing_s=closing_s[row] * (position == batches[row] - 1),
        warmup=warmup[row],
        epoch=rows.epoch.astype(np.int64)[row],
        host_cost=host.main_cost[row],
        sync_s=(np.minimum(rows.sync_s, compute) / batches)[row],
    )  # type: ignore[misc]
    loaders = [cost for cost in host.costs if cost.kind == "loader"]
    steady = int((~steps.warmup).sum())
    return replace(
        run,
        steps=steps,
        validation_s=run.validation_s - float(queued_s.sum()),
        stages=run.stages
        + tuple(_loader_stage(c, steady, c.source in host.computing) for c in loaders),
        fetch_times=None if in_graph else summarise_fetches(rows.fetch_s),
        host_costs=host.costs,
        profile=_profile(log, known_mean(parts.host_s[~warmup])),
        compiles=tuple(replace(event, time_s=event.time_s - origin) for event in compiles),
        work=_work(log, known_median(steps.examples)),
        wait_is_lower_bound=lower_bound,
        unavailable=unavailable,
    )


def _find_completions(log: RunLog, rows: Rows) -> tuple[Floats, bool]:
    """When the device finished each row, and whether any row's last launch was waited for."""
    if not log.completions:
        return rows.work_end, False
    completions = table(log.completions, 2)
    launches, first = np.unique(completions[:, 0], return_index=True)
    probed = np.flatnonzero(np.isin(rows.last_launch, launches))
    done = completions[first[np.searchsorted(launches, rows.last_launch[probed])], 1]
    # A call that compiles queues its work only afterwards.
    compiles = [e for e in log.compiles[:] if e.trains and e.time_s >= rows.start[0]]
    compiling_s = np.bincount(
        steps_of(compiles, rows.start), [event.trace_s for event in compiles], len(rows.start)
    )
    queued = np.maximum(np.minimum(rows.work_start + compiling_s, rows.work_end), rows.work_start)
    probes, compiled = np.column_stack([probed, done]), np.flatnonzero(compiling_s).tolist()
    # The latest probe may be of the middle of a step. Those before that step were done by then.
    before = np.flatnonzero(rows.last_launch < launches[-1])
    bound = (int(before[-1]) if len(before) else -1), completions[first[-1], 1]
    return completion_times(queued, rows.work_end, probes, compiled, bound), len(probed) > 0


def _queued_by_row(validations: Floats, rows: Rows, done: Floats) -> Floats:
    """Validation begins on the host while an asynchronous device still trains. This is how long."""
    if not len(validations):
        return np.zeros(len(rows.start))
    row = np.searchsorted(rows.start, validations[:, 0], side="right") - 1
    spans, row = validations[row >= 0], row[row >= 0]
    overlap = np.clip(done[row] - spans[:, 0], 0, spans[:, 1] - spans[:, 0])
    return np.bincount(row, overlap, len(rows.start)).astype(float)


def _seconds_by_row(spans: Floats, rows: Rows) -> Floats:
    if not len(spans):
        return np.zeros(len(rows.start))
    spans = spans[
        (spans[:, 0] >= rows.start[0]) & (spans[:, 0] < max(rows.start[-1], rows.end[-1]))
    ]
    row = np.searchsorted(rows.start, spans[:, 0], side="right") - 1
    return np.bincount(row, np.diff(spans)[:, 0], len(rows.start)).astype(float)


def _with_graph_fetches(run: Run, log: RunLog, rows: Rows) -> tuple[Rows, bool]:
    """Places each fetch at the start of its call. Also says whether the wait is a lower bound."""
    if log.input_probe is None:
        return rows, False
    stop = int(rows.first_fetch[-1] + rows.batches[-1])
    gaps = log.input_probe.gaps(int(rows.first_fetch[0]), stop)
    if gaps is None:
        return rows, False
    wait = wait_from_gaps(rows, gaps)
    lower_bound = False
    if np.isnan(wait).all():
        if run.overlaps_input or not any(stage.python for stage in run.stages):
            return rows, False
        # Nothing works ahead, so the step stands still for as long as the Python code runs.
        wait = np.minimum(rows.python_s, rows.graph_end - rows.graph_start)
        lower_bound = any(not s.python and s.kind not in _CHEAP_KINDS for s in run.stages)
    wait = np.minimum(wait, np.maximum(rows.graph_end - rows.graph_start - rows.model_s, 0))
    work_start = rows.work_start + wait
    fetched = rows._replace(
        fetch_s=wait, fetch_end=work_start, work_start=work_start, work_s=rows.work_s - wait
    )
    return fetched, lower_bound


def _confirmed(log: RunLog, rows: Rows, compute_s: Floats) -> list[Compile]:
    events = [event for event in log.compiles[:] if rows.start[0] <= event.time_s <= rows.end[-1]]
    if not any(event.suspected for event in events):
        return events
    slow = compute_s > SUSPECT_FACTOR * np.median(compute_s)
    return [
        event
        for event, row in zip(events, steps_of(events, rows.start), strict=True)
        if slow[row] or not event.suspected
    ]


def _warmup(compiles: list[Compile], rows: Rows, first_row: int) -> Flags:
    """The first call, and those that compiled something for the first and last time."""
    warmup = np.zeros(len(rows.start), dtype=bool)
    warmup[0] = first_row == 0
    again = {id(event) for event in recurring(compiles, rows.start)}
    warmup[steps_of([event for event in compiles if id(event) not in again], rows.start)] = True
    return warmup


def _loader_stage(cost: HostCost, steps: int, computes: bool) -> Stage:
    return Stage(
        method=None,
        label=cost.source.name or "loop",
        kind="loader",
        source=cost.source,
        python=True,
        per_element_s=cost.seconds / steps,
        per_batch_s=cost.seconds / steps,
        python_cpu_per_batch_s=cost.seconds / steps if computes else nan,
        parallelism=1,
    )


def _work(log: RunLog, examples: float) -> Work | None:
    parts = [work for estimate in log.facts.work if (work := estimate(examples))]
    if not parts or len(parts) < len(log.facts.work):
        return None
    return Work(*map(sum, zip(*map(astuple, parts), strict=True)))
