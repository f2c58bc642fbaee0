"""Splits each step into input wait, compute and host time, as the device lived it."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uplift_nb._core.measurements import FetchTimes, Floats
from uplift_nb._recorder.log import Rows


class Split(NamedTuple):
    start: Floats
    input_wait_s: Floats
    compute_s: Floats
    host_s: Floats
    done: Floats  # when the device finished the step


def completion_times(
    launch: Floats,
    returned: Floats,
    probes: Floats,
    compiled: Sequence[int] = (),
    bound: tuple[int, float] = (-1, np.inf),
) -> Floats:
    """When an asynchronous device finished each step, given (row, time) for some of them.

    The device is a queue: a step begins once it is launched and the one before is done. Between
    two probes all steps get the one service time that makes the queue end at the second probe.
    No probe shows the steps that were done before the device last ran dry, or that follow the last
    probe. Probes are often late and never early, so those get the least of the latest few times.
    So do those before a row that `compiled`, whose pause could hide a queue of any length.
    `bound` is a row that was done by that time, and may have been long before.
    """
    if not len(probes):
        return returned
    service = np.zeros(len(launch))
    first, previous, latest_s = 0, -np.inf, deque[float](maxlen=4)
    for row, time in probes:
        stop = int(row) + 1
        if stop <= first:
            continue
        before = bisect_left(compiled, stop)
        pause = compiled[before - 1] if before and latest_s else -1
        if pause > first:
            ready = np.maximum(launch[first:stop], previous)
            room_s = _longest_service(ready, time)[: pause - first]
            service[first:pause] = usual_s = min(*latest_s, room_s.min())
            done = ready[: pause - first] + usual_s * np.arange(pause - first, 0, -1)
            first, previous = pause, done.max()
        longest = _longest_service(np.maximum(launch[first:stop], previous), time)
        busy_from, each_s = first + int(longest.argmin()), longest.min()
        if row != pause:  # a program's first run takes longer than its others
            latest_s.append(each_s)
        service[first:busy_from], service[busy_from:stop] = min(latest_s), each_s
        first, previous = stop, time
    room_s = _longest_service(np.maximum(launch[first : bound[0] + 1], previous), bound[1])
    service[first:] = room_s.min(initial=min(latest_s))
    total = np.cumsum(service)
    done = np.maximum.accumulate(launch - (total - service)) + total
    return np.asarray(np.maximum(done, returned))


def _longest_service(ready: Floats, done: float) -> Floats:
    """For each step, what it and each later one may take if all are to be `done` by then."""
    return np.maximum(done - ready, 0.0) / np.arange(len(ready), 0, -1)


def split(rows: Rows, done: Floats, apart_s: Floats, *, is_queued: bool) -> Split:
    """`is_queued` says that the device worked on after calls had returned."""
    # Whatever the host does while the device still works on the step before costs nothing.
    start = np.maximum(rows.start, np.append(-np.inf, done[:-1]))
    end = np.maximum(np.append(rows.start[1:], rows.end[-1]), done)

    fetch_s = np.fmax(rows.fetch_s, 0)
    stall = np.clip(rows.fetch_end - start, 0, fetch_s)
    # Between two calls of one step, an asynchronous device is busy and a synchronous one is not.
    busy = done - np.maximum(rows.work_start, start) if is_queued else rows.work_s
    if (is_inside := rows.fetch_end > rows.work_start).any():  # a fetch in the middle of the step
        busy = np.where(is_inside, np.minimum(busy, done - start - stall), busy)
    host = np.maximum(end - start - apart_s - stall - busy, 0)

    return Split(start, stall, busy, host, done)


def summarise_fetches(fetch_s: Floats) -> FetchTimes | None:
    timed = np.sort(fetch_s[fetch_s > 0])
    if not len(timed):
        return None
    # This is `np.quantile`, which takes a tenth of all that a brief run costs.
    return FetchTimes(*np.interp([0, 0.5, 0.75], np.linspace(0, 1, len(timed)), timed).tolist())
