"""Measures how long the device stands idle while Python starts a step's ops one by one."""

import weakref
from collections import deque
from math import nan
from typing import Any

from uplift_nb._core.measurements import Eager
from uplift_nb._core.source import Source, Stack, innermost, source_of, user_stack
from uplift_nb._frameworks.jax.results import find_smallest, is_ready
from uplift_nb._recorder.log import RunFacts

SAMPLED_STEPS = 8
MOST_COMPILING = 0.3  # of a step that counts
# JAX's Python never takes this long for one op. What does is the user's own work, which a
# compiled step would have to do as well.
LONGEST_DISPATCH_S = 3e-3


class EagerMeter:
    """For the first steps of one run. Those that compile for long are left out."""

    def __init__(self, facts: RunFacts) -> None:
        self.is_sampling = True
        self._facts = facts
        self._running: deque[weakref.ref[Any]] = deque()
        self._first: object = None  # the gradient that a step begins with
        self._began = self._previous_end = nan
        self._ops, self._idle_s, self._compile_s = 0, 0.0, 0.0  # in this step
        self._steps: list[tuple[int, float, float]] = []  # ops, idle time, and the whole time

    def begin_gradient(self, gradient: object, start: float) -> None:
        self._previous_end = start
        self._first = self._first or gradient
        if gradient is not self._first:
            return
        if self._compile_s < MOST_COMPILING * (start - self._began):
            self._steps.append((self._ops, self._idle_s, start - self._began - self._compile_s))
            ops, idle_s, total_s = map(sum, zip(*self._steps, strict=True))
            if ops:
                self._facts.eager = Eager(ops / len(self._steps), idle_s / total_s)
            self.is_sampling = len(self._steps) < SAMPLED_STEPS
        self._began, self._ops, self._idle_s, self._compile_s = start, 0, 0.0, 0.0

    def add_compile(self, seconds: float) -> None:
        self._compile_s += seconds
        self._previous_end += seconds

    def add_call(self, result: Any, end: float, *, is_op: bool, site: Stack = ()) -> None:
        """`site` is that of the eager gradient that the call is in."""
        while self._running and is_ready(self._running[0]()):
            self._running.popleft()
        if is_op:
            self._ops += 1
            if not self._running and end > self._previous_end:
                self._idle_s += min(end - self._previous_end, LONGEST_DISPATCH_S)
            if self._facts.step_source == Source():
                self._facts.step_source = _find_step(site or user_stack())
        self._running.extend(map(weakref.ref, find_smallest(result)))
        self._previous_end = end


def _find_step(stack: Stack) -> Source:
    """The function, or else the line."""
    here = innermost(stack)
    return source_of(stack[0][0]) if here.function else here
