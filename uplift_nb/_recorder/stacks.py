"""Says from a thread's stack what it is doing."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from types import CodeType
from typing import Generic, TypeVar

from uplift_nb._core.observations import Activity, CodeProfile, HotLine, ModelCalls, Stall
from uplift_nb._core.source import (
    GIL_WAIT_S,
    AnyFrame,
    Frames,
    Source,
    globals_on_line,
    is_user_file,
    package_of,
    source_of,
)
from uplift_nb._recorder.events import HostKind
from uplift_nb._recorder.input_lines import LOADER_METHODS, named_frames
from uplift_nb._recorder.loop_flow import is_invariant
from uplift_nb._recorder.probes import Probes, Role
from uplift_nb._recorder.tracing import Timings

T = TypeVar("T")

# The usual names of the functions that decorators put around the one that the user meant to call.
_DECORATORS = {"wrapper", "error_handler", "inner_f"}
MOST_LINES, KEPT_LINES, DEEPEST = 1024, 32, 8
MISSED_SAMPLE_S = 0.05
# Lines that were timed count as one sample for this much time.
SAMPLE_S = 0.01

Frameworks = Mapping[str, Probes]  # by module
# The user's functions, innermost first, the line in the first, and what it calls: package and name.
_Place = tuple[tuple[CodeType, ...], int, str, str]


class Profiler:
    """Counts the lines at which the user's code is found, and its calls of a model."""

    def __init__(self) -> None:
        self._samples = Counter[_Place]()
        self._calls: dict[tuple[Source, str, bool], ModelCalls] = {}

    def sample(self, stacks: Iterable[Frames], late_s: float) -> None:
        """A call that keeps the GIL makes a sample late, and it then counts for those missed."""
        weight = 1 + int(late_s / MISSED_SAMPLE_S)
        for stack in stacks:
            if (key := _place(stack)) and (key in self._samples or len(self._samples) < MOST_LINES):
                self._samples[key] += weight

    def add_call(self, call: ModelCalls) -> None:
        key = call.source, call.method, call.is_single_batch
        if before := self._calls.get(key):
            call = replace(call, count=before.count + 1, seconds=before.seconds + call.seconds)
        if before or len(self._calls) < MOST_LINES:
            self._calls[key] = call

    def read(self, traced: Iterable[Timings] = ()) -> CodeProfile:
        """The time of a line that was traced stands in for its samples."""
        seconds = defaultdict[_Place, float](float)
        for stack, each_s in (pair for timings in traced for pair in timings.items()):
            if key := _place(stack):
                seconds[key] += each_s
        timed = {(codes[0], line) for codes, line, *_ in seconds}
        counts = Counter({key: round(each_s / SAMPLE_S) for key, each_s in seconds.items()})
        counts.update(
            {k: n for k, n in self._samples.copy().items() if (k[0][0], k[1]) not in timed}
        )
        lines = (_describe(place, count) for place, count in (+counts).most_common(KEPT_LINES))
        return CodeProfile(tuple(lines), tuple(self._calls.copy().values()))


class GilHolder(Generic[T]):
    """A look that waits for the GIL finds its holder only by waiting out the switch interval.

    Any sooner, it finds the next call that lets go, however brief. So each look of the first kind
    also stands for some of the second.
    """

    def __init__(self, stands_for: int = 1) -> None:
        self._stands_for = stands_for
        self._owed: list[T] = []

    def blame(self, found: T | None, late_s: float) -> T | None:
        if late_s >= sys.getswitchinterval():
            self._owed = [found] * self._stands_for if found else []
        elif late_s >= GIL_WAIT_S and self._owed:
            return self._owed.pop()
        return found


def _describe(place: _Place, samples: int) -> HotLine:
    (code, *_), line, library, callee = place
    within, is_same = (
        tuple(map(source_of, place[0])),
        is_invariant(code.co_filename, code.co_name, line),
    )
    return HotLine(source_of(code, line), within, library, callee, samples, is_same)


def _place(stack: Iterable[AnyFrame]) -> _Place | None:
    own: list[AnyFrame] = []
    callee = None
    for frame in stack:
        if is_user_file(frame.f_code.co_filename):
            own.append(frame)
        elif not own and frame.f_code.co_name not in _DECORATORS:
            callee = frame
    if not own:
        return None
    code, line = own[0].f_code, own[0].f_lineno or 0
    called = (package_of(callee), callee.f_code.co_name) if callee else ("", "")
    if "gc" in code.co_names and "gc" in globals_on_line(code, line):
        called = "gc", ""  # any frame below it is that of a finaliser or a callback
    return tuple(frame.f_code for frame in own[:DEEPEST]), line, *called


def find_host_owner(
    stack: Frames, loop: Set[CodeType], frameworks: Frameworks
) -> tuple[HostKind, Source] | None:
    """For a loop between its steps. `loop` is the code that holds the loop itself."""
    roles = _roles(stack, frameworks)
    if "model" in roles and "input" not in roles:  # layers can also augment a batch
        return "model", Source()
    if not (own := named_frames(stack, loop)):
        return None
    line, calls = source_of(own[0].f_code, own[0].f_lineno), stack[: stack.index(own[0])][::-1]
    for framework in frameworks.values():
        if part := framework.name_host_work(calls):
            return ("code", replace(line, function=part.function)) if part.name else ("model", part)
    return "code", line


def is_in_callback(stack: Frames) -> bool:
    return any(frame.f_code.co_name.startswith("on_") for frame in stack)


def describe_stall(
    seconds: float, stack: Frames, others: Iterable[Frames], frameworks: Frameworks
) -> Stall:
    activity = _activity({frame.f_code.co_name for frame in stack}, _roles(stack, frameworks))
    loading = (_innermost(each) for each in others if "worker" in _roles(each, frameworks))
    elsewhere = None if activity == "host" else next(filter(None, loading), None)
    return Stall(seconds, activity, _innermost(stack) or Source(), elsewhere)


def _roles(stack: Frames, frameworks: Frameworks) -> set[Role | None]:
    return {
        frameworks[module].role_of(frame.f_code)
        for module, frame in zip(map(package_of, stack), stack, strict=True)
        if module in frameworks
    }


def _activity(names: set[str], roles: set[Role | None]) -> Activity:
    """The names are those that frameworks and users alike give such functions."""
    if "evaluate" in names:
        return "validation"
    if any(name.startswith("on_") for name in names) or "predict" in names:
        return "host"
    if "input" in roles or names & LOADER_METHODS:
        return "input"
    return "step" if "step" in roles or "train_step" in names else "host"


def _innermost(stack: Frames) -> Source | None:
    own = (frame for frame in stack if is_user_file(frame.f_code.co_filename))
    return next((source_of(frame.f_code, frame.f_lineno) for frame in own), None)
