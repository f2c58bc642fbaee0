"""Times the work that is not the model's between a model's call and its update.

That stretch counts as compute. A metric, say, would otherwise hide in it. The same samples give a
line to a loop over the examples, which the autograd graph has shown.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import (
    GIL_WAIT_S,
    Frames,
    Source,
    group_by_function,
    is_user_file,
    source_of,
)
from uplift_nb._frameworks.torch.foreign_work import ForeignWork, has_loop
from uplift_nb._recorder.input_lines import named_frames
from uplift_nb._recorder.stacks import GilHolder
from uplift_nb._recorder.tracing import Timings

# One or two stack samples can land anywhere.
FEWEST_SAMPLES = 4
MOST_LINES = 256
SHORTEST_S = 2e-5  # of a traced line, in each step
# After a first sample that waited for the GIL, this many follow closely. The step is traced if this
# share of them all waited.
CLOSE_SAMPLES, WAITING_SHARE = 24, 0.1


class StepSamples:
    def __init__(
        self, is_validating: Callable[[], bool] = bool, *, is_queued: bool = False
    ) -> None:
        self._is_validating = is_validating
        self.foreign = ForeignWork(is_queued=is_queued)
        self.loop_ops = 0  # for each example
        self.outer_loops: tuple[StepPart, ...] | None = None  # around the backward pass, once read
        self._loops = Counter[Source]()
        self._loading: set[Source] = set()
        self._counts = Counter[Source]()
        self._seconds: dict[Source, float] = {}
        self._traced: dict[Source, float] = {}  # in each step
        self._gil = GilHolder[Source](stands_for=3)  # a model's own code seldom holds it long
        self._waits = self._since_first_wait = 0

    @property
    def has_found(self) -> bool:
        is_placing_loop = self.loop_ops and self._loops.total() < 2 * FEWEST_SAMPLES
        return bool(self._counts or is_placing_loop or 0 < self._since_first_wait < CLOSE_SAMPLES)

    @property
    def needs_trace(self) -> bool:
        return self._waits >= max(FEWEST_SAMPLES, WAITING_SHARE * self._since_first_wait)

    def take(self, stack: Frames, pause_s: float, late_s: float) -> None:
        if self._is_validating() or any(frame.f_code.co_name == "_next_data" for frame in stack):
            return
        if self.loop_ops and (loop := self._find_loop(stack)):
            self._loops[loop] += 1
        line = self._blame(stack, late_s)
        # Code that lets go of the GIL only for moments keeps a sample out until it has ended.
        is_suspect = (
            line or late_s >= sys.getswitchinterval() or self.foreign.find_side_lines(stack)
        )
        self._waits += late_s >= GIL_WAIT_S and bool(is_suspect)
        self._since_first_wait += self._waits > 0
        if line and (line in self._counts or len(self._counts) < MOST_LINES):
            self._seconds[line] = self._seconds.get(line, 0.0) + pause_s + late_s
            self._counts[line] += 1

    def _blame(self, stack: Frames, late_s: float) -> Source | None:
        foreign, is_forced = self.foreign, late_s >= sys.getswitchinterval()
        if is_forced:
            foreign.note_gil_holder(stack)
        # After a shorter wait for the GIL, this is only the next line that lets go of it.
        is_placed = is_forced or late_s < GIL_WAIT_S
        is_foreign = (
            (is_forced and foreign.is_python(stack))
            or (is_placed and (foreign.is_aside(stack) or foreign.loads_ahead(stack)))
            or foreign.is_in_library(stack)
            or (not self.loop_ops and foreign.is_wasted(stack))
        )
        return self._gil.blame(self._name(stack) if is_foreign else None, late_s)

    def take_trace(self, timings: Timings) -> None:
        foreign, traced = self.foreign, defaultdict[Source, float](float)
        tests = foreign.is_python, foreign.is_aside, foreign.loads_ahead, foreign.is_in_library
        for stack, seconds in timings.items():
            if any(test(stack) for test in tests) and (line := self._name(stack)):
                traced[line] += seconds
        self._traced = {line: each_s for line, each_s in traced.items() if each_s >= SHORTEST_S}

    def _name(self, stack: Frames) -> Source | None:
        named = named_frames(stack, self.foreign.step_sites.keys())
        line = source_of(named[0].f_code, named[0].f_lineno) if named else None
        if line and self.foreign.loads_ahead(stack):
            self._loading.add(line)
        return line

    def _find_loop(self, stack: Frames) -> Source | None:
        steps = self.foreign.step_sites.keys()
        for depth, frame in enumerate(stack):
            code = frame.f_code
            if is_user_file(code.co_filename) and code not in steps and has_loop(code):
                named = named_frames(stack[depth:], steps)
                return source_of(named[0].f_code, frame.f_lineno) if named else None
        return None

    def parts(self, steps: int) -> Iterator[StepPart]:
        """That loop, and one for each function, at its busiest line."""
        yield from self.outer_loops or ()
        if self.loop_ops:
            [(loop, _)] = self._loops.copy().most_common(1) or [(Source(), 0)]
            yield StepPart("example loop", loop, self.loop_ops, is_eager=True)
        counts, traced = group_by_function(self._counts.copy()), group_by_function(self._traced)
        sampled = group_by_function(
            {k: s / steps for k, s in self._seconds.copy().items() if steps}
        )
        for function in {**sampled, **traced}:
            is_sampled = sum(counts[function].values()) >= FEWEST_SAMPLES
            # Samples miss some of the Python, and a trace all of a wait.
            both = sampled[function] if is_sampled else {}, traced[function]
            if lines := max(both, key=lambda lines: sum(lines.values())):
                line, each_s = max(lines, key=lines.__getitem__), sum(lines.values())
                kind: Any = "loading" if line in self._loading else "python"
                yield StepPart(kind, line, wall_s=each_s, cpu_s=each_s)
