"""What has to hold of a record, beyond its types, before the rules and the views may see it."""

from dataclasses import astuple, fields, replace
from typing import Any

import numpy as np

from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import Device, Floats
from uplift_nb._core.measurements import OldSteps, Run, Steps
from uplift_nb._files.records import Header

LONGEST_S, LARGEST, MOST_WORKERS = 1e10, 1e30, 100_000


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _within(values: Any, low: float, high: float, *, may_lack: bool = True) -> None:
    numbers: Floats = np.asarray(values, dtype=float)
    fits = ((numbers >= low) & (numbers <= high)) | (np.isnan(numbers) & may_lack)
    require(fits.all(), "a value is out of range")


def _alike(*columns: Any) -> None:
    require(len({len(column) for column in columns}) == 1, "columns differ in length")


def header(found: Header) -> Header:
    _worker(found.worker)
    require(not found.cluster or 0 < found.cluster.size <= MOST_WORKERS, "a cluster is too large")
    return found


def _worker(found: Worker | None) -> None:
    require(
        not found or 0 <= found.index <= found.rank < found.count <= MOST_WORKERS, "no such worker"
    )


def steps(found: Steps) -> Steps:
    _alike(*(getattr(found, column.name) for column in fields(Steps)))
    _within(found.start_s, -LONGEST_S, LONGEST_S, may_lack=False)
    _within([found.duration_s, found.closing_s], -1e-3, LONGEST_S, may_lack=False)
    _within([found.input_wait_s, found.compute_s, found.host_s, found.sync_s], -1, LONGEST_S)
    _within(found.examples, 0, LARGEST)
    _within([found.epoch, found.host_cost], -1, 2**53)
    return found


def device(found: Device) -> Device:
    _alike(found.time_s, found.span_s, *found.metrics.values())
    _within([found.time_s, found.span_s], -LONGEST_S, LONGEST_S, may_lack=False)
    # A driver can report anything, and one odd reading is no reason to lose the rest.
    sane = {name: np.where(abs(v) <= LARGEST, v, np.nan) for name, v in found.metrics.items()}
    return replace(found, metrics=sane)


def facts(run: Run) -> Run:
    _worker(run.worker)
    require(
        min(run.step_count, run.pooled - 1, run.batches_per_call - 1) >= 0, "a count is too low"
    )
    _within(run.batches_per_call, 1, 1e7)
    _within([run.validation_s, run.interference_s], -1, LONGEST_S, may_lack=False)
    _within([run.cores, run.setting.unix_s], 0, LONGEST_S)
    if run.fetch_times:
        _within(astuple(run.fetch_times), 0, LONGEST_S, may_lack=False)
    count = len(run.stages)
    for index, stage in enumerate(run.stages):
        require(stage.consumer is None or index < stage.consumer < count, "stages are out of order")
        require(stage.fused_with is None or 0 <= stage.fused_with < count, "no such stage")
        _within(
            [value for value in vars(stage).values() if type(value) is float], -LARGEST, LARGEST
        )
    for mark in run.stage_marks:
        require(len(mark.seconds) % 3 == 0, "a mark is incomplete")
        _within(mark.seconds, -LONGEST_S, LARGEST)
    for cost in run.host_costs:
        _within([cost.seconds, cost.steps - 1], 0, LARGEST, may_lack=False)
    for event in run.compiles:
        _within([event.time_s, event.call_s, event.trace_s], -LONGEST_S, LONGEST_S, may_lack=False)
    if run.buffered_bytes:
        _alike(*run.buffered_bytes)
        require(len(run.buffered_bytes[0]), "a series is empty")
        _within(run.buffered_bytes, -LONGEST_S, LARGEST, may_lack=False)
    if run.placement and run.placement.kind == "tpu":
        require(run.placement.seen, "no such accelerator")
    if run.past:
        _past(run.past)
    _observations(run)
    if inner := run.validation:
        require(not (inner.validation or inner.devices), "validation holds more than its steps")
        old = int(inner.past.stretches.count.sum()) if inner.past else inner.first_step
        require(0 <= old == inner.first_step, "steps are missing")
        _within(steps(facts(inner).steps).host_cost, -1, len(inner.host_costs) - 1)
    return run


def _observations(run: Run) -> None:
    _within([run.start_s, run.end_s], -LONGEST_S, LONGEST_S)
    _within([run.between_s, run.stall.seconds if run.stall else 0], 0, LONGEST_S, may_lack=False)
    for profile in (run.profile, run.profile_before):
        _within([line.samples for line in profile.lines], 1, LARGEST)
        for calls in profile.calls:
            _within([calls.count - 1, calls.seconds], 0, LONGEST_S, may_lack=False)
    for part in run.step_parts:
        _within([part.ops, part.size, part.wall_s, part.cpu_s, part.step_s], 0, LARGEST)
        require(
            part.kind != "conversion" or len(part.settings) == 2, "a conversion lacks its types"
        )


def _past(past: OldSteps) -> None:
    rows = past.stretches
    _alike(steps(rows.means), rows.first, rows.count, rows.longest_s, rows.waiting_count)
    _alike(past.class_s, past.class_count)
    _within(rows.means.host_cost, -1, len(rows.host_functions) - 1)
    _within(np.concatenate([rows.count, past.class_count]), 1, 1e12)
    _within(np.concatenate([rows.first, rows.longest_s, past.class_s]), 0, 1e12, may_lack=False)
    _within(rows.waiting_count, 0, 1e12)
    _within([past.squares, past.idle_gaps, past.longest_idle_gap_s], -1, LARGEST)
    require(past.class_count.sum() == rows.count[~rows.means.warmup].sum(), "counts disagree")
