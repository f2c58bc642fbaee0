"""Times the Python functions that a watched pipeline calls: generators, `py_function` and its kin.

TensorFlow's own timings cannot tell computing from waiting, and are missing with autotuning off.
"""

import weakref
from time import perf_counter, thread_time
from typing import Any

from uplift_nb._recorder.patching import Function, hide_frame


class Clock:
    __slots__ = ("__weakref__", "cpu_s", "wall_s")

    def __init__(self) -> None:
        self.wall_s = self.cpu_s = 0.0


# By TensorFlow's token for the function.
clocks: "weakref.WeakValueDictionary[str, Clock]" = weakref.WeakValueDictionary()


def token_of(op_type: str, node: Any) -> str | None:
    """For an op, or its NodeDef, that calls a Python function."""
    if op_type not in ("PyFunc", "PyFuncStateless", "EagerPyFunc"):
        return None
    return str(getattr(node, "node_def", node).attr["token"].s.decode())


def take_longest_s(some: list[Clock]) -> float:
    """Resets the clocks. Their functions may have run side by side, so times are not added."""
    longest_s = max(clock.wall_s for clock in some)
    for clock in some:
        clock.wall_s = 0.0
    return longest_s


def timed(original: Function) -> Function:
    def wrapper(self: Any, token: Any, *args: Any) -> Any:
        clock = clocks.get(token)
        wall, cpu = (perf_counter(), thread_time()) if clock else (0.0, 0.0)
        try:
            return original(self, token, *args)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if clock:
                wall, cpu = perf_counter() - wall, thread_time() - cpu
                clock.wall_s += wall
                clock.cpu_s += cpu

    return wrapper
