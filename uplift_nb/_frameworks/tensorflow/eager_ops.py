"""Measures how much of an eager step is Python and dispatch, by timing the ops of a few steps."""

import weakref
from threading import current_thread, get_ident
from time import perf_counter
from typing import Any

import numpy as np
from tensorflow.python import pywrap_tfe

from uplift_nb._core.measurements import Eager
from uplift_nb._core.source import innermost, source_of, user_stack
from uplift_nb._recorder.hub import Watch
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.patching import Function, Patches, hide_frame

SAMPLED_STEPS = 8
# TensorFlow's Python never takes this long between two ops. What does is the user's own work,
# which a graph would have to do as well.
LONGEST_DISPATCH_S = 1e-3

_samples: "weakref.WeakKeyDictionary[RunLog, _Sample]" = weakref.WeakKeyDictionary()


def sample(watch: Watch) -> None:
    """Call at each eager gradient."""
    log = watch.tracker.log
    if log is None or not log.calls or not watch.tracker.working:
        return
    if log not in _samples:
        if log.kind == "loop":
            here = innermost(user_stack())
            log.step_source = source_of(user_stack()[0][0]) if here.function else here
        _samples[log] = _Sample(watch, log.calls)
        log.on_close.append(_samples[log].patches.undo)
    _samples[log].update(log)


class _Sample:
    def __init__(self, watch: Watch, first_step: int) -> None:
        self._watch = watch
        self._thread = get_ident()
        self._first_step = first_step
        self._ops: list[tuple[float, float]] | None = []  # (time since the op before, own time)
        self._previous: tuple[object, float] = (None, 0.0)
        self.patches = Patches()
        self.patches.wrap(pywrap_tfe, "TFE_Py_FastPathExecute", self._timed)

    def _timed(self, original: Function) -> Function:
        def wrapper(*args: Any) -> Any:
            start = perf_counter()
            try:
                result = original(*args)
            except BaseException as error:
                hide_frame(error)
                raise
            self._watch.loop.hub.faults.guard("eager timing", self._note, args, start)
            return result

        return wrapper

    def _note(self, args: tuple[Any, ...], start: float) -> None:
        tracker, ops = self._watch.tracker, self._ops
        is_own = get_ident() == self._thread and tracker.working
        if ops is not None and (is_own or hasattr(current_thread(), "_uplift_nb_replica")):
            end, (cycle, previous) = perf_counter(), self._previous
            if not args[1].startswith("Iterator"):
                ops.append((start - previous if cycle is tracker.cycle else 0.0, end - start))
            self._previous = (tracker.cycle, end)

    def update(self, log: RunLog) -> None:
        steps = log.calls - self._first_step
        if not self._ops or not steps:
            return
        # Most ops of a step are tiny, so the median op is as good as pure dispatch.
        dispatch_s = float(np.median([own for _, own in self._ops]))
        dispatch_s = min(dispatch_s, LONGEST_DISPATCH_S / 10)
        overhead_s = sum(
            min(gap, LONGEST_DISPATCH_S) + min(own, dispatch_s) for gap, own in self._ops
        )
        log.eager = Eager(len(self._ops) / steps, overhead_s / sum(map(sum, self._ops)))
        if steps >= SAMPLED_STEPS:
            self._ops = None
            self.patches.undo()
