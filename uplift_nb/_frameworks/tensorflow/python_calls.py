"""Times the Python functions that a pipeline or a step calls, such as a `py_function`.

TensorFlow's own timings cannot tell computing from waiting, and are missing with autotuning off.
"""

import weakref
from collections.abc import Callable
from time import thread_time
from typing import Any

from uplift_nb._recorder.line_timer import LineTimer
from uplift_nb._recorder.patching import Args, Function, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events


class Clock:
    __slots__ = ("__weakref__", "cpu_s", "lines", "taken_s", "wall_s")

    def __init__(self, lines: LineTimer | None = None) -> None:
        self.lines = lines
        self.wall_s = self.cpu_s = self.taken_s = 0.0


# By TensorFlow's token for the function.
clocks: "weakref.WeakValueDictionary[str, Clock]" = weakref.WeakValueDictionary()


def token_of(op_type: str, node: Any) -> str | None:
    """For an op, or its NodeDef, that calls a Python function."""
    if op_type not in ("PyFunc", "PyFuncStateless", "EagerPyFunc"):
        return None
    return str(getattr(node, "node_def", node).attr["token"].s.decode())


def take_longest_s(some: list[Clock]) -> float:
    """Since the call before. The functions may have run side by side, so times are not added."""
    longest_s = max((clock.wall_s - clock.taken_s for clock in some), default=0.0)
    for clock in some:
        clock.taken_s = clock.wall_s
    return longest_s


def make_timer(session: Session) -> Callable[[Function], Function]:
    """For the function through which TensorFlow calls them all."""

    def calling(events: Events, args: Args, kwargs: Any) -> tuple[Clock, float] | None:
        if (clock := clocks.get(args[1])) is None:
            return None
        if clock.lines:
            clock.lines.begin()
        return clock, thread_time()

    def called(events: Events, began: Any, result: Any, start: float, end: float) -> None:
        clock, cpu_s = began[0], thread_time() - began[1]
        clock.wall_s += end - start
        clock.cpu_s += cpu_s
        if clock.lines:
            clock.lines.end(end - start, cpu_s)

    return observer(
        session, called, before=calling, failed=called, is_inner=True, probe="stage timing"
    )
