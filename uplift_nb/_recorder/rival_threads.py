"""Finds a thread that keeps the training thread from the GIL, such as a logger's writer.

That draws out every part of a step, and would be blamed on whichever lets go of the GIL most often.
"""

import operator
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import (
    GIL_WAIT_S,
    Frames,
    Source,
    framework_modules,
    group_by_function,
    is_user_file,
    package_of,
    read_stack,
    source_of,
)
from uplift_nb._recorder.scheduler import ThreadTimes, read_thread_times

INTERVAL_S = 0.25
FEWEST_READINGS = 3
# A thread that costs less of an interval than this is not looked at.
NOTABLE_SHARE = 0.1


class _Reading(NamedTuple):
    time: float
    threads: dict[int, ThreadTimes]


class RivalThreads:
    """It reads nothing while stack samples get the GIL at once."""

    def __init__(self, training_thread: int) -> None:
        self._training = training_thread
        self._before: _Reading | None = None
        self._looks = self._late_looks = 0  # since then
        self._lost_s = defaultdict[Source, float](float)  # by function, at each of its lines
        self._readings = Counter[Source]()

    def note_look(self, now: float, late_s: float) -> None:
        self._looks += 1
        self._late_looks += late_s >= GIL_WAIT_S
        before = self._before
        if late_s < GIL_WAIT_S or (before and now - before.time < INTERVAL_S):
            return
        reading = _Reading(now, _read_python_threads())
        rival, lost_s = self._find_rival(before, reading) if before else (0, 0.0)
        if lost_s and (source := _describe(read_stack(rival))):
            self._lost_s[source] += lost_s
            self._readings[replace(source, line=None)] += 1
        self._before, self._looks, self._late_looks = reading, 0, 0

    def _find_rival(self, before: _Reading, now: _Reading) -> tuple[int, float]:
        """The busiest other thread, and the seconds that it cost, if they are notable."""
        used = {
            ident: ThreadTimes._make(map(operator.sub, times, before.threads[ident]))
            for ident, times in now.threads.items()
            if ident in before.threads
        }
        if (own := used.pop(self._training, None)) is None or not used:
            return 0, 0.0
        rival, seconds = max(used, key=lambda ident: used[ident].cpu_s), now.time - before.time
        # A wait for the GIL wakes a thread twice: to ask for it, and to take it. Its holder has to
        # stop for that, as one that computes without the GIL does not.
        waits = min(own.wakings / 2, used[rival].wakings)
        lost_s = min(
            used[rival].cpu_s,
            seconds - own.cpu_s - own.core_wait_s,
            seconds * self._late_looks / self._looks,
            waits * sys.getswitchinterval(),
        )
        return rival, lost_s * (lost_s >= NOTABLE_SHARE * seconds)

    def parts(self, steps: int) -> Iterator[StepPart]:
        for function, lines in group_by_function(self._lost_s.copy()).items():
            if steps and self._readings[function] >= FEWEST_READINGS:
                busiest = max(lines, key=lines.__getitem__)
                yield StepPart("rival thread", busiest, wall_s=sum(lines.values()) / steps)


def _read_python_threads() -> dict[int, ThreadTimes]:
    """Without ours, and without a framework's, which run the Python of a step or a pipeline."""
    threads = (t for t in threading.enumerate() if not t.name.startswith(("uplift-", "Dummy-")))
    found = ((each.ident, each.native_id and read_thread_times(each.native_id)) for each in threads)
    return {ident: times for ident, times in found if ident and times}


def _describe(stack: Frames) -> Source | None:
    """The user's outermost function, or else the library that the thread works for."""
    if own := [frame for frame in stack if is_user_file(frame.f_code.co_filename)]:
        return source_of(own[-1].f_code, own[-1].f_lineno)
    known = {*sys.stdlib_module_names, *framework_modules}
    return next((Source(name) for name in map(package_of, stack[::-1]) if name not in known), None)
