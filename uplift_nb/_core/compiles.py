"""Tells compilation that every run needs from compilation that keeps coming back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uplift_nb._core.measurements import Compile, Floats, Ints, Run, Steps
from uplift_nb._core.usage import in_use

# Length buckets, each with a short last batch, compile this often and then never again.
MOST_ONE_OFFS = 10
# Fewer new shapes than this can all be short last batches.
FEWEST_NEW_SHAPES = 5
# What calling a compiled function costs beside its arithmetic, at a generous estimate.
CALL_S = 2e-3
# Compiling a step with XLA takes many times as long as running it: at least this part of the call.
XLA_SHARE = 0.8
RECOMPILED = "the model was compiled again, which throws its traced step away"


class StepTimes(NamedTuple):
    """Seconds for each step."""

    work: Floats
    host: Floats
    wait: Floats

    @classmethod
    def of(cls, steps: Steps) -> "StepTimes":
        return cls(steps.compute_s, steps.host_s, np.nan_to_num(steps.input_wait_s))

    @property
    def total(self) -> Floats:
        return self.work + self.host + self.wait


def steps_of(compiles: Sequence[Compile], start_s: Floats) -> Ints:
    """The index of the step in which each one happened."""
    times = [event.time_s for event in compiles]
    return np.maximum(np.searchsorted(start_s, times, side="right") - 1, 0).astype(np.int64)


def recurring(compiles: Sequence[Compile], start_s: Floats) -> list[Compile]:
    """The events of those functions that compile again and again."""
    found: list[Compile] = []
    for source in dict.fromkeys(event.source for event in compiles):
        events = [e for e in compiles if e.source == source and e.cause != "first"]
        steps = np.unique(steps_of(events, start_s))
        late = int((steps >= len(start_s) / 2).sum())
        if (
            len(steps) > MOST_ONE_OFFS
            or (len(steps) >= FEWEST_NEW_SHAPES and late >= 2)
            or len(steps) >= max(3, len(start_s) / 2)
            or (late and sum(event.cause != "shape" for event in events) >= 2)
        ):
            found += events
    return found


def seconds_compiling(run: Run, compiles: Sequence[Compile]) -> Floats:
    """For each step, how much longer it took than it would have without these events."""
    steps = run.steps
    lost = np.zeros(len(steps))
    if not compiles or not len(steps):
        return lost
    rows = steps_of(compiles, steps.start_s)
    clean = ~steps.warmup & ~np.isnan(steps.compute_s)
    clean[steps_of([event for event in run.compiles if event.trains], steps.start_s)] = False
    if clean.any():
        usual_s = float(np.median(steps.compute_s[clean])) * run.batches_per_call
    elif run.work:
        usual_s = CALL_S + run.work.seconds(on_gpu=bool(in_use(run)))
    else:
        # No step shows what a call alone takes. Tracing was timed; XLA's part has to be assumed.
        usual_s = min(event.call_s - event.trace_s for event in compiles)
        usual_s *= 1 - XLA_SHARE if any(event.kind == "xla" for event in compiles) else 1
    for row, event in zip(rows, compiles, strict=True):
        # A call on several batches is recorded as that many equal steps.
        cost_s = max(event.call_s - usual_s, event.trace_s)
        lost[row : row + run.batches_per_call] += cost_s / run.batches_per_call
    # A helper may compile while the loop makes a batch. The step itself never does.
    waited_s = np.nan_to_num(steps.input_wait_s) * all(event.trains for event in compiles)
    return np.minimum(lost, steps.duration_s - waited_s)


def take_compiling(run: Run, compiles: Sequence[Compile], parts: StepTimes) -> StepTimes:
    """What is left of the parts without these events. Summarised steps may stand in front."""
    left, old = parts._asdict(), np.zeros(len(parts.work) - len(run.steps))
    # A step compiles inside itself, and a helper between the steps.
    for trains, order in ((True, ("work", "host")), (False, ("host", "wait", "work"))):
        events = [event for event in compiles if event.trains == trains]
        due = np.append(old, seconds_compiling(run, events))
        for name in order:
            taken = np.minimum(due, left[name])
            left[name], due = left[name] - taken, due - taken
    return StepTimes(**left)
