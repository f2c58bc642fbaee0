"""Splits each step into input wait, compute and host time, as the device lived it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uplift_nb._core.measurements import Floats, Stage
from uplift_nb._recorder.log import Rows

# Handing over a batch that is ready takes up to this long. A job on in-memory input pays it too,
# so it is a fixed cost of the step and no wait.
HANDOVER_S = 3e-4
# A slow or busy machine takes up to this long, which shows when the stages take far less.
SLOW_HANDOVER_S = 3e-3


class Split(NamedTuple):
    start: Floats
    input_wait_s: Floats
    compute_s: Floats
    host_s: Floats
    done: Floats  # when the device finished the step


def completion_times(launch: Floats, returned: Floats, probes: Floats) -> Floats:
    """When an asynchronous device finished each step, given (row, time) for some of them.

    The device is a queue: a step begins once it is launched and the one before is done. Between
    two probes all steps get the one service time that makes the queue end at the second probe.
    """
    if not len(probes):
        return returned
    service = np.zeros(len(launch))
    first, previous = 0, -np.inf
    for row, time in probes:
        stop = int(row) + 1
        if stop <= first:
            continue
        remaining = np.arange(stop - first, 0, -1)
        longest = min(
            ((time - launch[first:stop]) / remaining).min(), (time - previous) / remaining[0]
        )
        service[first:stop] = max(longest, 0.0)
        first, previous = stop, time
    service[first:] = service[first - 1]
    total = np.cumsum(service)
    done = np.maximum.accumulate(launch - (total - service)) + total
    return np.asarray(np.maximum(done, returned))


def split(rows: Rows, probes: Floats, apart_s: Floats, handover_s: float) -> Split:
    done = completion_times(rows.work_start, rows.work_end, probes)
    # Whatever the host does while the device still works on the step before costs nothing.
    start = np.maximum(rows.start, np.append(-np.inf, done[:-1]))
    end = np.maximum(np.append(rows.start[1:], rows.end[-1]), done)

    fetch_s = np.nan_to_num(rows.fetch_s)
    stall = np.clip(rows.fetch_end - start, 0, fetch_s)
    # Between two calls of one step, an asynchronous device is busy and a synchronous one is not.
    busy = done - np.maximum(rows.work_start, start) if len(probes) else rows.work_s
    host = np.maximum(end - start - apart_s - stall - busy, 0)

    wait = np.maximum(stall - handover_s, 0)
    return Split(start, wait, busy + stall - wait, host, done)


def handover(fetch_s: Floats, stages: Sequence[Stage]) -> float:
    """The part of a fetch from Python that is no wait."""
    fetched = fetch_s[fetch_s > 0]
    if not len(fetched):
        return 0.0
    usual_s, long_s = np.quantile(fetched, [0.5, 0.75])
    stages_s = sum(np.inf if stage.hides_work else stage.per_batch_s for stage in stages)
    if len(stages) == 1 and stages[0].kind == "arrays":
        stages_s = 0.0  # it is the input from memory that any other is held against
    if stages and 3 * stages_s < usual_s <= SLOW_HANDOVER_S:
        return float(min(long_s, 1.5 * usual_s))
    # Even where nearly every step waits, the quickest fetch tends to have found its batch.
    return float(min(HANDOVER_S, usual_s, 1.5 * fetched.min()))
