"""Times the user's lines for a moment, with Python's trace function.

A stack sample needs the GIL. Code that computes gives that up only in certain calls, so samples
land on those, however brief they are, and miss the lines before them.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from uplift_nb._core.source import Frame, frames_from, is_user_file

# Only an interval this long can hide a wait, as for the GIL or for a core.
LONG_S = 5e-5
# A pause this long is not the cost of tracing, and does not bring its deadline closer.
PAUSE_S = 5e-3
# Tracing draws out the time between two events, the more so the shorter that is. It accounts for
# half of an interval that is this many times as long as the trace function's quickest call.
HALF_TRACING = 2.4
# It also slows a comprehension by this factor, though that reports no events.
COMPREHENSION_SLOWING = 2.5
# A loop on one line has the clock read once in this many turns, each a fraction of an event's cost.
MOST_TURNS, TURN_COST = 1000, 0.5
# Lines that add up to less than this share of the untraced time get some back: at most this many
# times what was taken out, since the trace function's own time was theirs too.
TOO_LITTLE, MOST_RETURNED = 0.7, 3.0
# A call that takes less than this share of the time counts for the line that made it.
SMALLEST_SHARE = 0.005

# CPU seconds by stack, innermost frame first. The empty stack has the time that is left out.
Timings = dict[tuple[Frame, ...], float]

# Tracing ends at a function whose qualified name begins with one of these. The adapters add theirs.
barred: set[str] = set()


def may_trace() -> bool:
    """Not where a debugger or a coverage tool does.

    Python 3.10 writes a traced frame's variables back, over what another thread has just set. On
    Windows, a thread's CPU clock moves in steps of 16 ms.
    """
    is_free = sys.gettrace() is None and inspect.isbuiltin(sys.settrace)
    return is_free and sys.version_info >= (3, 11) and sys.platform != "win32"


def _is_barred(frame: FrameType) -> bool:
    return str(getattr(frame.f_code, "co_qualname", "")).startswith(tuple(barred))


class _Line:
    own_s = 0.0
    tracing_s = 0.0


class _Call:
    """All calls of one function that come the same way."""

    def __init__(self, caller: "_Call | None", frame: FrameType) -> None:
        self.caller, self.code = caller, frame.f_code
        self.module = {"__name__": frame.f_globals.get("__name__")}  # the rest may be large
        self.called_at = (frame.f_back and frame.f_back.f_lineno) or 0
        is_comprehension = self.code.co_name.endswith("comp>")
        self.slowing = COMPREHENSION_SLOWING if is_comprehension else 1.0
        self.has_lines = is_user_file(self.code.co_filename) and not is_comprehension
        self.callees: dict[tuple[int, int], _Call] = {}
        self.lines = defaultdict[int, _Line](_Line)

    def stack(self, line: int) -> Iterator[Frame]:
        call: _Call | None = self
        while call:
            yield Frame(call.code, line, call.module)
            line, call = call.called_at, call.caller


class Trace:
    """Of all that this thread does between `start` and `stop`."""

    def __init__(self, longest_s: float, counts: Callable[[], bool] | None = None) -> None:
        """It gives up after that much CPU time. Time is left out while `counts` says no."""
        self.thread = get_ident()
        self._deadline = perf_counter() + longest_s
        self._counts = counts
        self._calls: list[_Call] = []
        self._call: Any = None
        self._line = 0
        self._turns = 0  # of a loop on one line, since the clock was read
        self._left_out, self._quickest_s = _Line(), LONG_S
        self._tracer: Any = None
        self._since, self._waited_s = 0.0, perf_counter() - thread_time()

    def start(self) -> None:
        frames = list(frames_from(sys._getframe(1)))[::-1]
        if any(map(_is_barred, frames)):
            return
        own = (n for n, frame in enumerate(frames) if is_user_file(frame.f_code.co_filename))
        del frames[: next(own, -1)]
        for frame in frames:
            self._calls.append(_Call(self._calls[-1] if self._calls else None, frame))
        self._call, self._line, self._tracer = self._calls[-1], frames[-1].f_lineno, self._note
        for frame, call in zip(frames, self._calls, strict=True):
            frame.f_trace, frame.f_trace_lines = self._tracer, call.has_lines
        self._read_wait()
        self._since = perf_counter()
        sys.settrace(self._tracer)

    def stop(self, usual_s: float) -> Timings:
        """Takes the CPU time that the same work needs untraced. Empty if it gave up on the way."""
        is_whole = self._tracer is not None
        self._let_go()
        for call in self._calls:
            call.callees.clear()  # which leaves no reference cycle
        if not is_whole:
            return {}
        lines = [each for call in self._calls for each in call.lines.values()]
        total_s = self._left_out.own_s + sum(each.own_s for each in lines)
        # A loop that watches the clock takes no longer when it is traced, and gets that time back.
        if total_s < TOO_LITTLE * usual_s and (tracing_s := sum(each.tracing_s for each in lines)):
            factor = min((usual_s - total_s) / tracing_s, MOST_RETURNED)
            for each in lines:
                each.own_s += factor * each.tracing_s
        least_s = SMALLEST_SHARE * total_s
        timings = defaultdict[tuple[Frame, ...], float](float, {(): self._left_out.own_s})
        for call in reversed(self._calls):  # which puts each before its caller
            seconds = sum(each.own_s for each in call.lines.values())
            if call.caller and seconds < least_s:
                call.caller.lines[call.called_at].own_s += seconds
            else:
                for number, each in call.lines.items():
                    timings[tuple(call.stack(number))] += each.own_s
        return timings

    def _let_go(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer and sys.gettrace() is tracer:  # or else the user has opened a debugger
            sys.settrace(None)
            for frame in frames_from(sys._getframe(1)):
                frame.f_trace, frame.f_trace_lines = None, True

    def _note(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno == self._line and self._turns < MOST_TURNS:
            self._turns += 1
            return None
        now = perf_counter()
        try:
            call = self._call
            self._add_interval(call, now - self._since)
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
        if (paused_s := perf_counter() - now) > LONG_S:  # as to collect garbage. It is in no line
            self._deadline += max(paused_s - self._read_wait(), 0.0) * (paused_s > PAUSE_S)
        elif 0 < paused_s < self._quickest_s:
            self._quickest_s = paused_s
        self._since = perf_counter()
        return self._tracer if event == "call" else None  # None keeps the frame's tracer

    def _add_interval(self, call: _Call, seconds: float) -> None:
        if seconds > LONG_S:
            seconds = max(seconds - self._read_wait(), 0.0)
        half_s, self._turns = HALF_TRACING * self._quickest_s * (1 + TURN_COST * self._turns), 0
        own_s = seconds * seconds * seconds / (seconds * seconds + half_s * half_s) / call.slowing
        line = call.lines[self._line] if not self._counts or self._counts() else self._left_out
        line.own_s += own_s
        line.tracing_s += seconds - own_s

    def _enter(self, caller: _Call, frame: FrameType) -> None:
        key = id(frame.f_code), frame.f_back.f_lasti if frame.f_back else 0
        if (call := caller.callees.get(key)) is None:
            if _is_barred(frame):
                self._let_go()
                return
            call = caller.callees[key] = _Call(caller, frame)
            self._calls.append(call)
        self._call, self._line = call, frame.f_lineno
        frame.f_trace_lines = call.has_lines

    def _read_wait(self) -> float:
        """The time that this thread has not run, since the last call."""
        before_s, self._waited_s = self._waited_s, perf_counter() - thread_time()
        self._deadline += self._waited_s - before_s
        return self._waited_s - before_s
