"""Learns when JAX has finished a call, which returns as soon as its work is queued."""

import sys
import time
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from math import inf
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any

import jax

from uplift_nb._frameworks.jax.arguments import is_float
from uplift_nb._recorder.probes import Wait

# The part of the time that training may spend waiting for a step, so that it is timed exactly.
TIMING_BUDGET = 0.002
# Beside a step this long, it does not matter how late a thread gets the GIL.
LONG_STEP_S = 0.05
MARKED_OPS = 64


@dataclass
class _Function:
    is_keeping_up: bool = False  # at the latest look, its result was ready before the next call
    latencies_s: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    timing_due: float = 0.0
    smallest: tuple[int, int] = (-1, 0)  # how many results it has, and which of them that is

    def pick(self, results: Any) -> list[Any]:
        leaves = jax.tree.leaves(results)
        if len(leaves) == self.smallest[0] and (found := find_smallest(leaves[self.smallest[1]])):
            return found
        found = find_smallest(leaves)
        if found:
            self.smallest = len(leaves), [id(_unwrap(leaf)) for leaf in leaves].index(id(found[0]))
        return found


@dataclass
class _Probe:
    function: _Function
    launch: float
    cpu_s: float  # of the training thread
    ready_by: float | None = None  # infinite if the device was still busy at the next call


class Results:
    """A call is done when its smallest result is. That is seldom donated to the next.

    Another thread waits for it, and has to get the GIL to read the clock. If the loop goes on in
    Python, that is milliseconds late, and an idle device would look busy. So where the device has
    run dry anyway, the training thread times a call itself, rarely, and that bounds the others.
    """

    marks_in_order = True

    def __init__(self) -> None:
        self.latest: Any = None  # the results of the call that is being reported
        self.key = 0  # tells its function from others
        self.marked: deque[weakref.ref[Any]] = deque(maxlen=MARKED_OPS)  # of a marked step's ops
        self.unchecked: tuple[_Probe, weakref.ref[Any]] | None = None
        self.calls = 0  # before the latest, for whoever counts them
        self.failure: tuple[BaseException, int] | None = None  # the first, and `calls` at the time
        self._functions = defaultdict[int, _Function](_Function)
        can_read_clock = hasattr(time, "pthread_getcpuclockid")
        self._cpu_clock = time.pthread_getcpuclockid(get_ident()) if can_read_clock else None

    def check(self) -> None:
        """Call at the first call after a mark, before that can donate the marked result."""
        if self.unchecked:
            (probe, reference), self.unchecked = self.unchecked, None
            probe.function.is_keeping_up = is_ready(reference())
            probe.ready_by = perf_counter() if probe.function.is_keeping_up else inf

    def forget(self) -> None:
        self.latest = None

    def mark(self) -> Wait:
        function, calls = self._functions[self.key], self.calls
        arrays = [*function.pick(self.latest), *(each() for each in self.marked)]
        self.latest = None
        self.marked.clear()
        probe = _Probe(function, perf_counter(), thread_time())
        if function.is_keeping_up and probe.launch >= function.timing_due:
            if done := self._wait(arrays, calls):
                function.latencies_s.append(latency_s := done - probe.launch)
                function.timing_due = done + latency_s / TIMING_BUDGET
            return lambda: done
        if arrays and arrays[0] is not None:
            self.unchecked = probe, weakref.ref(arrays[0])

        def wait() -> float | None:
            done = self._wait(arrays, calls)
            arrays.clear()
            if probe.ready_by != inf and (done or probe.ready_by):
                return self._correct(probe, min(done or inf, probe.ready_by or inf))
            return done

        return wait

    def _wait(self, arrays: list[Any], calls: int) -> float | None:
        try:
            for array in arrays:
                if array is not None:
                    array.block_until_ready()
        except RuntimeError as error:
            if not any(array is not None and array.is_deleted() for array in arrays):
                self.failure = self.failure or (error.with_traceback(None), calls)
            return None
        return perf_counter()

    def _correct(self, probe: _Probe, seen: float) -> float:
        function = probe.function
        if seen - probe.launch > LONG_STEP_S:
            function.timing_due = max(function.timing_due, seen + 1)
        if not function.latencies_s or self._cpu_clock is None:
            return seen
        try:
            running_s = time.clock_gettime(self._cpu_clock) - probe.cpu_s
        except OSError:
            return seen  # the training thread has ended
        # This thread has asked for the GIL twice: to begin waiting, and afterwards.
        late_s = min(running_s, 2.5 * sys.getswitchinterval())
        return min(seen, max(seen - late_s, probe.launch + min(function.latencies_s)))


def find_smallest(results: Any) -> list[Any]:
    """One array, or none. Among scalars, a loss is kept where a counter is donated."""
    arrays = [
        each for each in map(_unwrap, jax.tree.leaves(results)) if isinstance(each, jax.Array)
    ]
    size = min((array.size for array in arrays), default=0)
    smallest = [array for array in reversed(arrays) if array.size == size]
    return [next(filter(is_float, smallest), smallest[0])] if smallest else []


def _unwrap(leaf: Any) -> Any:
    """A random key cannot say whether it is ready, and the array inside it can."""
    return getattr(leaf, "_base_array", leaf)


def is_ready(array: Any) -> bool:
    """An array that is gone counts as ready, since nothing holds it to wait for it."""
    return array is None or array.is_deleted() or bool(array.is_ready())
