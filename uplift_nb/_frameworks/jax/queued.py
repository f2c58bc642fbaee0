"""Times the work that a loop queues on the device between its steps.

Such a call returns at once, and the next step waits behind it, so its time would pass as the
model's. For a few steps of a run, each call is therefore waited for.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Stack, innermost, user_stack
from uplift_nb._frameworks.jax.results import find_smallest
from uplift_nb._recorder.input_lines import InputLines

TIMED_STEPS = 3
# After this many calls with no step, the loop may be over.
MOST_CALLS = 128
# A call and the wait for its result take up to this long, however little there is to compute.
SHORTEST_WAIT_S = 3e-4
# Timing ends as soon as the work between two steps is less than this part of a step.
NOTABLE_SHARE = 0.1

_Call = tuple[Stack, str | None]  # with the name of the user's function, if it is no op


class QueueMeter:
    """It waits for nothing in a loop that calls only its step."""

    def __init__(self, lines: InputLines) -> None:
        self._lines = lines
        self._is_drained, self._calls = False, 0
        self._gap = defaultdict[_Call, float](float)
        self._timed: list[tuple[dict[_Call, float], float]] = []  # a gap, and the step after it

    def add_call(self, function: str | None, result: Any, start: float) -> bool:
        """Of an op or a jitted function. Says whether it goes on timing, as `add_step` does."""
        waited_s = _wait_for(result) - start if self._is_drained else 0.0
        self._gap[user_stack(), function] += waited_s * (waited_s >= SHORTEST_WAIT_S)
        self._calls += 1
        return self._calls < MOST_CALLS

    def add_step(self, result: Any, start: float) -> bool:
        gap, self._gap, self._calls = self._gap, defaultdict(float), 0
        if not gap:
            return False
        step_s = _wait_for(result) - start
        if not self._is_drained:  # that wait was for all earlier steps too
            self._is_drained = True
            return True
        self._timed.append((gap, step_s))
        return len(self._timed) < TIMED_STEPS and sum(gap.values()) >= NOTABLE_SHARE * step_s

    def parts(self, steps: int) -> Iterator[StepPart]:
        """One for each line. What did not come back in every gap counts for nothing."""
        if len(self._timed) < TIMED_STEPS:
            return
        gaps, steps_s = zip(*self._timed, strict=True)
        for stack, function in gaps[0]:
            if stack and (wall_s := min(gap.get((stack, function), 0.0) for gap in gaps)):
                line = innermost(stack)
                yield StepPart(
                    "queued input" if self._lines.makes_batch(stack) else "queued",
                    replace(line, function=function or line.function),
                    wall_s=wall_s,
                    step_s=min(steps_s),
                )


def _wait_for(result: Any) -> float:
    """Gives the time at which it was ready."""
    for array in find_smallest(result):
        with suppress(RuntimeError):  # the user's code meets it too, when it reads a result
            array.block_until_ready()
    return perf_counter()
