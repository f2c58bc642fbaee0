"""Times the lines of one call, with Python's trace function.

A stack sample needs the GIL. Code that computes gives that up only in certain calls, so samples
land on those, however brief they are, and miss the lines before them.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from threading import get_ident
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from uplift_nb._core.source import Frame, frames_from, is_user_file

# Only an interval this long can hide a wait, for the GIL or for a core.
LONG_S = 5e-5
# Traced Python runs up to this many times slower, between events that are less than this far apart.
MOST_SLOWING, BRIEF_S = 15, 1e-6
MOST_TURNS = 1000

Timings = dict[tuple[Frame, ...], float]  # CPU seconds by stack, innermost frame first


def may_trace() -> bool:
    """Not where a debugger or a coverage tool does, and not in Python 3.10.

    That writes a traced frame's variables back, over what another thread has just set.
    """
    is_free = sys.gettrace() is None and inspect.isbuiltin(sys.settrace)
    return is_free and sys.version_info >= (3, 11)


class _Line:
    brief_s = 0.0  # the first `BRIEF_S` of each interval, which tracing has drawn out
    long_s = 0.0


class _Call:
    """All calls of one function that come the same way."""

    def __init__(self, caller: "_Call | None", frame: FrameType) -> None:
        self.caller, self.code = caller, frame.f_code
        self.module = str(frame.f_globals.get("__name__"))
        self.called_at = (frame.f_back and frame.f_back.f_lineno) or 0
        self.has_lines = is_user_file(self.code.co_filename)
        self.callees: dict[tuple[int, int], _Call] = {}
        self.lines = defaultdict[int, _Line](_Line)

    def stack(self, line: int) -> Iterator[Frame]:
        if self.caller:
            yield Frame(self.code, line, self.module)
            yield from self.caller.stack(self.called_at)


class Trace:
    """Of all that this thread calls between `start` and `stop`."""

    def __init__(self, longest_s: float) -> None:
        """It gives up after that long."""
        self.thread = get_ident()
        self._deadline = perf_counter() + longest_s
        self._turns = 0  # of a loop on one line, since the clock was read
        self._call = _Call(None, sys._getframe())
        self._calls: list[_Call] = []
        self._line = 0
        self._tracer: Any = None
        self._since = self._waited_s = 0.0

    def start(self) -> None:
        self._read_wait()
        self._tracer, self._since = self._note, perf_counter()
        sys.settrace(self._tracer)

    def stop(self, usual_s: float) -> Timings:
        """Takes the CPU time of such a call untraced. Empty if it gave up on the way."""
        is_whole = self._tracer is not None
        self._let_go()
        lines = [(call, *line) for call in self._calls for line in call.lines.items()]
        for call in self._calls:  # which leaves no reference cycle
            call.callees.clear()
        self._call.callees.clear()
        if not (is_whole and lines):
            return {}
        brief_s = sum(each.brief_s for *_, each in lines)
        left_s = usual_s - sum(each.long_s for *_, each in lines)
        factor = min(max(left_s / brief_s, 1 / MOST_SLOWING), 1)
        timings = defaultdict[tuple[Frame, ...], float](float)
        for call, line, each in lines:
            timings[tuple(call.stack(line))] += each.long_s + factor * each.brief_s
        return timings

    def _let_go(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer and sys.gettrace() is tracer:  # or else the user has opened a debugger
            sys.settrace(None)
            for frame in frames_from(sys._getframe()):
                frame.f_trace, frame.f_trace_lines = None, True

    def _note(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno == self._line and self._turns < MOST_TURNS:
            self._turns += 1
            return None
        now = perf_counter()
        try:
            call, seconds = self._call, now - self._since
            line = call.lines[self._line]
            if seconds > LONG_S:
                seconds = max(seconds - self._read_wait(), BRIEF_S)
            brief_s, self._turns = BRIEF_S * (1 + self._turns), 0
            if seconds > brief_s:
                line.long_s += seconds - brief_s
                seconds = brief_s
            line.brief_s += seconds
            if now > self._deadline or not self._tracer:
                self._let_go()
            elif event == "call":
                self._enter(call, frame)
            elif event == "return":  # or a generator's `yield`
                self._call, self._line = call.caller or call, call.called_at
                frame.f_trace, frame.f_trace_lines = None, True
            else:
                self._line = frame.f_lineno
        except Exception:  # it would be raised in the user's code. The samples still stand
            self._let_go()
        if perf_counter() - now > LONG_S:
            self._read_wait()  # which was in no line
        self._since = perf_counter()
        return self._tracer if event == "call" else None  # None keeps the frame's tracer

    def _enter(self, caller: _Call, frame: FrameType) -> None:
        key = id(frame.f_code), frame.f_back.f_lasti if frame.f_back else 0
        if (call := caller.callees.get(key)) is None:
            call = caller.callees[key] = _Call(caller, frame)
            self._calls.append(call)
        self._call, self._line = call, frame.f_lineno
        frame.f_trace_lines = call.has_lines

    def _read_wait(self) -> float:
        """The time that this thread has not run, since the last call."""
        before_s, self._waited_s = self._waited_s, perf_counter() - thread_time()
        return self._waited_s - before_s
