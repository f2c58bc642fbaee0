"""Measures how much of an eager step is Python and dispatch, by timing the ops of a few steps."""

import weakref
from math import nan
from statistics import median
from threading import current_thread
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from tensorflow.python import pywrap_tfe

from uplift_nb._core.measurements import Eager
from uplift_nb._core.source import innermost, source_of, user_stack
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import GRADIENT, EagerBegan
from uplift_nb._recorder.loop_cycles import MOST_HELD
from uplift_nb._recorder.patching import After, Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

SAMPLED_STEPS = 8
# By this step a loop has updated its weights twice, even if it accumulates gradients.
LATEST_STEP = 2 * MOST_HELD
# TensorFlow's Python never takes this long between two ops. What does is the user's own work,
# which a graph would have to do as well.
LONGEST_DISPATCH_S = 1e-3

timers: "weakref.WeakKeyDictionary[ActiveRun, Patches]" = weakref.WeakKeyDictionary()
_samples: "weakref.WeakKeyDictionary[ActiveRun, _Sample]" = weakref.WeakKeyDictionary()


class Op(NamedTuple):
    gap_s: float  # since the op before
    own_s: float


def time_ops(session: Session, run: ActiveRun, note: After) -> Patches:
    """In place of the run's timer so far, until the result is undone."""
    patches = timers.setdefault(run, Patches())
    patches.undo()
    timing = observer(session, note, is_inner=True, probe="eager timing")
    patches.wrap(pywrap_tfe, "TFE_Py_FastPathExecute", timing)
    run.on_close.append(patches.undo)
    return patches


def estimate_dispatch_s(ops: list[Op]) -> float:
    """Most ops of a step are tiny, so the median op is as good as pure dispatch."""
    each_s = min(median(op.own_s for op in ops), LONGEST_DISPATCH_S / 10) if ops else 0.0
    return sum(min(op.gap_s, LONGEST_DISPATCH_S) + min(op.own_s, each_s) for op in ops)


def sample_update(session: Session, events: Events) -> None:
    """Call before an optimizer's eager update, whose gradients a compiled function may give."""
    run = events.run
    known = run and _samples.get(run)
    if not run or events.fit or (known.is_over if known else run.log.calls > LATEST_STEP):
        return
    events.learn()
    cycle = events.tracker.cycle
    if cycle and cycle.level == GRADIENT and not events.tracker.is_in_step:
        events.emit(EagerBegan(perf_counter()))
        sample(session, events, is_partial=True)


def sample(session: Session, events: Events, *, is_partial: bool = False) -> None:
    """Call at each eager gradient. Of a partial step, some has run compiled."""
    run, tracker = events.run, events.tracker
    if not (run and events.is_learning and tracker.calls and tracker.is_in_step):
        return
    if run not in _samples:
        if not events.fit:
            here = innermost(user_stack())
            run.facts.step_source = source_of(user_stack()[0][0]) if here.function else here
        _samples[run] = _Sample(events, run.log.plain_s if is_partial else nan)
        time_ops(session, run, _samples[run].note_op)
    _samples[run].update(run)


class _Sample:
    def __init__(self, events: Events, worked_s: float) -> None:
        """`worked_s` is the run's work so far, where the ops are only a part of it."""
        self._events = events
        self._worked_s = worked_s
        self._first_step = events.tracker.calls
        self._ops: list[Op] | None = []
        self._previous = (0.0, 0.0)  # the start of the latest op's step, and that op's end

    @property
    def is_over(self) -> bool:
        return self._ops is None

    def note_op(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        tracker, ops = self._events.tracker, self._ops
        is_own = events is self._events and tracker.is_in_step
        if ops is not None and (is_own or hasattr(current_thread(), "_uplift_nb_replica")):
            step, (previous_step, previous_end) = (
                tracker.cycle and tracker.cycle.start,
                self._previous,
            )
            if not args[1].startswith("Iterator"):
                ops.append(Op(start - previous_end if step == previous_step else 0.0, end - start))
            self._previous = (step or 0.0, end)

    def update(self, run: ActiveRun) -> None:
        steps = self._events.tracker.calls - self._first_step
        if self._ops is not None:
            self._events.learn()  # so that each op finds the tracker up to date
        if not self._ops or not steps:
            return
        total_s = float(np.fmax(sum(map(sum, self._ops)), run.log.plain_s - self._worked_s))
        run.facts.eager = Eager(len(self._ops) / steps, estimate_dispatch_s(self._ops) / total_s)
        if steps >= SAMPLED_STEPS:
            self._ops = None
            timers[run].undo()
