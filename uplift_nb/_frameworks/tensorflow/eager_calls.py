"""Times the models that a loop calls op by op beside its compiled step, such as a teacher.

Such a call counts as compute, though a small model spends nearly all of it in Python.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from time import perf_counter
from typing import Any

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source, frames_from, is_user_file, package_of, source_of
from uplift_nb._frameworks.modules import KERAS
from uplift_nb._frameworks.tensorflow import eager_ops
from uplift_nb._frameworks.tensorflow.eager_ops import SAMPLED_STEPS, Op
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.patching import Args
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stacks import find_host_owner
from uplift_nb._recorder.stream import Events


def sample(session: Session, events: Events, run: ActiveRun) -> None:
    """Call in a loop's second step, when its models have been built."""
    if run not in eager_ops.timers:
        run.facts.step_parts.append(_ModelCalls(session, events, run).parts)


class _ModelCalls:
    def __init__(self, session: Session, events: Events, run: ActiveRun) -> None:
        self._frameworks, self._thread = session.frameworks, events
        self._first_step = events.tracker.calls + 1
        # By the line that calls the model: the ops of each step.
        self._ops = defaultdict[Source, list[list[Op]]](lambda: [[] for _ in range(SAMPLED_STEPS)])
        self._previous: tuple[Source | None, float] = None, 0.0  # the latest op's line and end
        self._timer = eager_ops.time_ops(session, run, self._note_op)

    def _note_op(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        if events is not self._thread:
            return
        line = None if args[1].startswith("Iterator") else self._find_caller()
        events.catch_up()
        step, cycle = events.tracker.calls - self._first_step, events.tracker.cycle
        is_validating = cycle and cycle.feeds and cycle.feeds != events.tracker.feeds
        if step >= SAMPLED_STEPS:
            self._timer.undo()
        elif line and step >= 0 and not is_validating:
            gap_s = start - self._previous[1] if line == self._previous[0] else 0.0
            self._ops[line][step].append(Op(gap_s, end - start))
        self._previous = line, perf_counter()

    def _find_caller(self) -> Source | None:
        stack = list(frames_from(sys._getframe(2)))
        if find_host_owner(stack, set(), self._frameworks) != ("model", Source()):
            return None
        if any(frame.f_code.co_name == "train_on_batch" for frame in stack):
            return None  # Keras's own ops around its compiled step
        outermost = max(n for n, frame in enumerate(stack) if package_of(frame) in KERAS)
        own = (frame for frame in stack[outermost:] if is_user_file(frame.f_code.co_filename))
        return next((source_of(frame.f_code, frame.f_lineno) for frame in own), None)

    def parts(self, steps: int) -> Iterator[StepPart]:
        for line, each_step in self._ops.copy().items():
            if usual_s := median(map(eager_ops.estimate_dispatch_s, each_step)):
                yield StepPart("eager call", line, median(map(len, each_step)), wall_s=usual_s)
