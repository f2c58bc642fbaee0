"""Makes finished runs fit into a given amount of memory."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Run
from uplift_nb._core.past import as_past
from uplift_nb._core.resampling import thin_samples
from uplift_nb._core.windows import cut, cut_off, join_runs

STEP_BYTES, STRETCH_BYTES, OBJECT_BYTES, ARRAY_BYTES = 81, 113, 500, 200
# Enough for a verdict and its charts.
FEWEST_STEPS, FEWEST_STRETCHES, FEWEST_SAMPLES = 200, 32, 8


def weight(run: Run) -> int:
    """Roughly the bytes that it takes."""
    stretches = len(run.past.stretches.count) if run.past else 0
    objects = len(run.compiles) + len(run.stages) + len(run.stage_marks) + 10
    objects += len(run.profile.lines) + len(run.profile_before.lines)
    samples = sum((2 + len(d.metrics)) * (8 * len(d.time_s) + ARRAY_BYTES) for d in run.devices)
    samples += weight(run.validation) if run.validation else 0
    samples += 16 * len(run.buffered_bytes[0]) if run.buffered_bytes else 0
    return (
        len(run.steps) * STEP_BYTES + stretches * STRETCH_BYTES + objects * OBJECT_BYTES + samples
    )


def slim(run: Run, room: int = 0) -> Run:
    """With fewer steps held and fewer samples, down to about `room` bytes if that can be done."""
    if weight(run) <= room:
        return run
    held = max(FEWEST_STEPS, room // 3 // STEP_BYTES)
    if len(run.steps) > held or run.past:
        first = max(run.step_count - held, run.first_step)
        most = max(FEWEST_STRETCHES, room // 6 // STRETCH_BYTES)
        run = replace(cut(run, first), past=as_past([cut_off(run, first)], most))
    columns = sum(2 + len(device.metrics) for device in run.devices) or 1
    samples = max(FEWEST_SAMPLES, room // 3 // (8 * columns))
    buffered = run.buffered_bytes
    if buffered and len(buffered[0]) > samples:
        rows = np.column_stack([buffered[0], np.zeros_like(buffered[0]), buffered[1]])
        time_s, _, peaks = thin_samples(rows, ["memory_bytes"], samples).T
        buffered = (time_s, peaks)
    return replace(
        run,
        devices=tuple(_thinned(device, samples) for device in run.devices),
        buffered_bytes=buffered,
        validation=run.validation and slim(run.validation),
        stage_marks=run.stage_marks[:: -(-len(run.stage_marks) // samples) or 1][:-1]
        + run.stage_marks[-1:],
    )


def _thinned(device: Device, samples: int) -> Device:
    if len(device.time_s) <= samples:
        return device
    rows = np.column_stack([device.time_s, device.span_s, *device.metrics.values()])
    time_s, span_s, *columns = thin_samples(rows, list(device.metrics), samples).T
    metrics = dict(zip(device.metrics, columns, strict=True))
    return replace(device, time_s=time_s, span_s=span_s, metrics=metrics)


def fit_into(runs: Sequence[Run], room: int) -> list[Run]:
    """The largest give way first. If there are too many, the oldest after the first become one."""
    weights = [weight(run) for run in runs]
    if sum(weights) <= room:
        return list(runs)
    # What each may keep, if all that are smaller stay as they are. Some room is left for more.
    ordered, goal = np.sort(weights), 0.75 * room
    shares = (goal - np.cumsum(ordered) + ordered) / np.arange(len(runs), 0, -1)
    small = [slim(run, int(shares[shares < ordered][0])) for run in runs]
    ahead = np.cumsum([weight(run) for run in small[::-1]])
    kept = max(int((ahead <= goal).sum()), 1)
    if ahead[-1] <= room or len(small) - kept < 3:
        return small
    return [small[0], slim(join_runs(small[1:-kept]), room // 20), *small[-kept:]]
