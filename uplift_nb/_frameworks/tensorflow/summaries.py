"""Writes runs as TensorBoard's scalars.

`tf.summary.scalar` would need TensorBoard to be installed, and would date each value with the
time of writing. The events are therefore put together here.
"""

import heapq
import importlib.util
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from typing import Any

import numpy as np

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Floats, Ints, Run

Row = tuple[float, int, dict[str, float]]  # a time, a step, and values by tag


def write(runs: Sequence[Run], logdir: Any) -> None:
    if not runs:
        raise UpliftError("The recording holds no training, so there is nothing to write.")
    if not importlib.util.find_spec("tensorflow"):
        raise UpliftError("Writing for TensorBoard needs TensorFlow: pip install tensorflow")
    from tensorflow.core.util.event_pb2 import Event

    from uplift_nb._frameworks.tensorflow import logdirs

    root = logdirs.checked(logdir)
    with logdirs.writing_to(root):
        for run, folder in zip(runs, _folders(runs), strict=True):
            origin = run.setting.unix_s if isfinite(run.setting.unix_s) else time.time()
            label = "simulated " * run.is_simulated
            with logdirs.event_file(os.path.join(root, *folder)) as writer:
                for time_s, step, values in _rows(run):
                    event = Event(wall_time=origin + time_s, step=step)
                    for tag, value in values.items():
                        event.summary.value.add(tag=label + tag, simple_value=value)
                    writer.write(event.SerializeToString())


def _folders(runs: Sequence[Run]) -> Iterator[list[str]]:
    """TensorBoard draws a line for each folder."""
    totals, seen = Counter(run.worker for run in runs), Counter[object]()
    for run in runs:
        folder = [f"{run.worker.task}-{run.worker.index}"] if run.worker else []
        folder += [f"run-{seen[run.worker]}"] * (totals[run.worker] > 1)
        # A task's name may have come from a file.
        yield ["".join(c if c.isalnum() else "-" for c in part) for part in folder]
        seen[run.worker] += 1


def _rows(run: Run) -> Iterator[Row]:
    """In order of time. A device's sample stands at the step that was running."""
    steps = run.steps
    duration = steps.duration_s + steps.closing_s
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "duration_s": duration,
            "input_wait_s": steps.input_wait_s,
            "compute_s": steps.compute_s,
            "host_s": steps.host_s + steps.closing_s,
            "input_wait_fraction": steps.input_wait_s / duration,
            "examples_per_s": steps.examples / duration,
        }
    tables = [_table("steps", steps.start_s, run.first_step + np.arange(len(steps)), columns)]
    for device in run.devices:
        running = np.maximum(np.searchsorted(steps.start_s, device.time_s, "right") - 1, 0)
        tables.append(_table(device.name, device.time_s, run.first_step + running, device.metrics))
    return heapq.merge(*tables, key=lambda row: row[0])


def _table(group: str, times: Floats, steps: Ints, columns: Mapping[str, Floats]) -> Iterator[Row]:
    tags = [f"{group}/{name}" for name in columns]
    lists = (column.tolist() for column in (times, steps, *columns.values()))
    for time_s, step, *values in zip(*lists, strict=True):
        if known := {tag: v for tag, v in zip(tags, values, strict=True) if isfinite(v)}:
            yield time_s, step, known
