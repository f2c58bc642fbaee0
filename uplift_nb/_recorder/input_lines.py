"""Tells from a stack sample whether a loop is loading its next batch, where no hook sees that.

It is inside a generator or a loader's method then, or at a line whose result reaches the step.
"""

import inspect
from collections.abc import Iterable, Set
from types import CodeType

from uplift_nb._core.source import (
    AnyFrame,
    Frames,
    Source,
    Stack,
    is_comprehension,
    is_user_file,
    package_of,
    source_of,
)
from uplift_nb._recorder.loop_flow import Flow, read_flow

LOADER_METHODS = {"__getitem__", "__next__"}

# A thread whose innermost frame is in one of these waits for another thread or process.
_WAITING_IN = ("threading", "queue", "selectors", "multiprocessing", "concurrent")


class InputLines:
    """Those of one run. One thread adds to it, and any may read."""

    def __init__(self) -> None:
        self.codes: frozenset[CodeType] = frozenset()
        # Where fetches are timed, their lines are the input, and those after them are host code.
        self._fetching: frozenset[tuple[CodeType, int]] = frozenset()
        self._building: frozenset[tuple[CodeType, int]] = frozenset()  # what is fetched from
        self._flows: dict[tuple[CodeType, int], Flow] = {}

    def add(self, step: Stack) -> None:
        """`step` is where a loop calls its step."""
        flows = {(code, line): read_flow(code.co_filename, code, line) for code, line in step}
        self._flows = {**self._flows, **flows}
        self.codes |= {code for code, _ in step}

    def add_fetch(self, site: Stack) -> None:
        if not self._fetching.issuperset(site):
            self._fetching |= set(site)
            code, line = site[0]
            self._building |= {(code, n) for n in read_flow(code.co_filename, code, line).lines}

    def feeds_step(self, stack: Iterable[tuple[CodeType, int]]) -> bool:
        return any(line in flow.lines for code, line in stack for flow in self._flows_of(code))

    def makes_batch(self, stack: Stack, callee: str | None = None) -> bool:
        """Like `feeds_step`, but also for a call among the step's own arguments.

        `callee` is what the innermost line has called, where that has a name.
        """
        for code, line in stack:
            if self._flows_of(code):
                return self.feeds_step(stack) or self._prepares(code, line, callee)
            callee = code.co_name
        return False

    def cut_to_callee(self, stack: Stack) -> Stack:
        """Leaves out what lies deeper than the function that the loop has called."""
        depth = next((n for n, (code, _) in enumerate(stack) if code in self.codes), len(stack))
        return stack[max(depth - 1, 0) :]

    def find_loader(
        self, stack: Frames, loop: Set[CodeType], others: Iterable[Frames]
    ) -> Source | None:
        """The function that is loading, if one is. `others` are the stacks of the other threads."""
        # These stand between the loop and its loader: they fetch, and do not call the step.
        wrappers = {code for code in loop - self.codes if _is_loader(code)}
        loop = loop - wrappers
        own = named_frames(stack, loop)
        called = [frame for frame in own if frame.f_code not in loop]
        is_in_loader = _has_loader(called) or any(frame.f_code in wrappers for frame in stack)
        place = _place_in(loop, own)
        may_load = not self._fetching or (called and place in self._fetching)
        # A trainer takes batches from a library's iterator with none of the user's code between.
        is_pulled = bool(own) and not (called or self._fetching) and _is_iterating(stack, own[0])
        is_loading = is_in_loader or is_pulled or place in self._building
        if not (is_loading or (may_load and self.is_at_input_line(stack, loop))):
            return None
        # A loader's threads may keep this one from the GIL, so it need not be seen to wait.
        library = package_of(stack[0]) if not called and stack[0] is not own[0] else ""
        workers = [
            frames
            for other in others
            if (_waits(stack) or library in map(package_of, other)) and not _waits(other)
            if (frames := named_frames(other, loop))
        ]
        called = max(workers, key=_has_loader, default=called)
        if not called:
            return source_of(own[0].f_code, own[0].f_lineno)
        # In a chain of generators, those further out only wait for the innermost.
        generators = (frame for frame in called if frame.f_code.co_flags & inspect.CO_GENERATOR)
        loaders = (frame for frame in reversed(called) if _is_loader(frame.f_code))
        return source_of((next(generators, None) or next(loaders, called[-1])).f_code)

    def _flows_of(self, code: CodeType) -> list[Flow]:
        return [flow for (each, _), flow in self._flows.items() if each is code]

    def _prepares(self, code: CodeType, line: int, callee: str | None) -> bool:
        """Whether what that line has called makes a step's arguments."""
        return any(flow.prepares(line, callee) for flow in self._flows_of(code))

    def is_at_input_line(self, stack: Frames, loop: Set[CodeType]) -> bool:
        depth = next((n for n, frame in enumerate(stack) if frame.f_code in loop), None)
        if depth is None:
            return False
        frame, callee = stack[depth], stack[depth - 1].f_code.co_name if depth else "__getitem__"
        return self._prepares(frame.f_code, frame.f_lineno, callee)


def named_frames(stack: Frames, loop: Set[CodeType]) -> list[AnyFrame]:
    """The user's. A comprehension or a lambda counts as the line that holds it."""
    return [
        frame
        for frame in stack
        if is_user_file(frame.f_code.co_filename)
        and (frame.f_code in loop or _has_name(frame.f_code))
    ]


def _place_in(loop: Set[CodeType], stack: Frames) -> tuple[CodeType, int] | None:
    return next(((frame.f_code, frame.f_lineno) for frame in stack if frame.f_code in loop), None)


def _has_name(code: CodeType) -> bool:
    return code.co_name != "<lambda>" and not is_comprehension(code.co_name)


def _has_loader(frames: Frames) -> bool:
    return any(_is_loader(frame.f_code) for frame in frames)


def _is_iterating(stack: Frames, caller: AnyFrame) -> bool:
    return any(frame.f_code.co_name == "__next__" for frame in stack[: stack.index(caller)])


def _is_loader(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in LOADER_METHODS


def _waits(stack: Frames) -> bool:
    return not stack or package_of(stack[0]) in _WAITING_IN
