"""Notices a run that stands still, and looks at what its threads are doing."""

import sys
from math import inf
from time import perf_counter
from types import FrameType
from typing import Literal, NamedTuple

from uplift_nb._core.source import Source, frames_from, is_user_file, source_of
from uplift_nb._recorder.log import RunLog

SHORTEST_S = 2.0
# It has to last this many times as long as the slow ones among the latest steps.
FACTOR = 5

Activity = Literal["input", "step", "validation", "host"]

# The frameworks' functions that the training thread waits in.
_FETCHES = {"_next_internal", "get_next_as_optional", "get_next", "__next__", "__getitem__"}
_STEPS = {"_call_flat", "quick_execute", "train_step", "train_function", "block_until_ready"}
# Those through which they call the user's input code on other threads.
_LOADS = {"generator_py_func", "generator_next_fn", "_call", "__call__", "get_index", "__getitem__"}


class Stall(NamedTuple):
    seconds: float
    activity: Activity
    source: Source  # the user's innermost code on the training thread
    elsewhere: Source | None  # the user's code that TensorFlow runs for it on another thread


class StallWatch:
    def __init__(self) -> None:
        self._validated = (0, -inf)  # how many validation steps there were, and since when

    def look(self, log: RunLog, slow_call_s: float) -> Stall | None:
        """`slow_call_s` is NaN during warm-up, when compiling may take any time."""
        now = perf_counter()
        if log.validation_steps != self._validated[0]:
            self._validated = (log.validation_steps, now)
        _, rows, _ = log.rows(1)
        if not (log.open and len(rows.end) and slow_call_s >= 0):
            return None
        seconds = now - max(float(rows.end[0]), self._validated[1])
        if seconds < max(SHORTEST_S, FACTOR * slow_call_s):
            return None
        frames = sys._current_frames()
        stack = list(frames_from(frames.pop(log.thread, None)))
        activity = _activity({frame.f_code.co_name for frame in stack})
        others = (_loading(frame) for frame in frames.values()) if activity != "host" else ()
        return Stall(
            seconds, activity, _innermost(stack) or Source(), next(filter(None, others), None)
        )


def _activity(names: set[str]) -> Activity:
    if "evaluate" in names:
        return "validation"
    if any(name.startswith("on_") for name in names) or "predict" in names:
        return "host"
    return "input" if names & _FETCHES else "step" if names & _STEPS else "host"


def _innermost(stack: list[FrameType]) -> Source | None:
    own = (frame for frame in stack if is_user_file(frame.f_code.co_filename))
    return next((source_of(frame.f_code, frame.f_lineno) for frame in own), None)


def _loading(frame: FrameType) -> Source | None:
    stack = list(frames_from(frame))
    by_framework = any(
        f.f_code.co_name in _LOADS
        and any(w in f.f_code.co_filename for w in ("tensorflow", "keras"))
        for f in stack
    )
    return _innermost(stack) if by_framework else None
