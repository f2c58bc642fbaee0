"""Finds the kit's hooks, probes, samplers and threads as they run, and makes any one raise.

Python's tracing does both, so a new one is found without being listed.
"""

import contextlib
import inspect
import os
import sys
import threading
from types import CodeType
from typing import NamedTuple

import uplift_nb
from uplift_nb import Recorder
from uplift_nb._core.source import hide_frame
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.session import Session

KIT = uplift_nb.__path__[0] + os.sep
CONTEXTLIB = contextlib.ExitStack.close.__code__.co_filename
GUARD = Faults.guard.__code__
# The means of guarding and of patching, which nothing could guard in turn.
TRUSTED = (GUARD, Faults.turn_off.__code__, hide_frame.__code__, Session.events.__code__)
TRUSTED += (Patches.__init__.__code__, Patches.__enter__.__code__, Patches.__exit__.__code__)
# What the user calls around the training may raise, as it does for a bad argument.
_AROUND = (uplift_nb.record, uplift_nb.step, Recorder.__enter__, Recorder.__exit__)
AROUND = [function.__code__ for function in _AROUND]
# A fault that lies deeper, or below a guard, gets out only through a function that is tried.
DEPTH = 3


class Injected(Exception):
    pass


class Call(NamedTuple):
    callee: CodeType
    caller: CodeType | None  # None for a guard

    def __str__(self):
        places = (
            f"{code.co_filename.removeprefix(KIT)}:{code.co_firstlineno} {code.co_name}"
            for code in filter(None, self)
        )
        return ", called by ".join(places)


def _call_at(frame):
    """None for a way into the kit, such as a wrapper or a thread: what it calls is tried."""
    code, callers = frame.f_code, []
    if not code.co_filename.startswith(KIT) or code in TRUSTED or code.co_name.startswith("<"):
        return None
    if code.co_flags & inspect.CO_GENERATOR or code.co_name in ("wrapper", "__del__"):
        return None
    while (frame := frame.f_back) and frame.f_code.co_filename.startswith((KIT, CONTEXTLIB)):
        if frame.f_code.co_filename != CONTEXTLIB and not frame.f_code.co_name.startswith("<"):
            callers.append(frame.f_code)
    if not callers:
        return None
    if any(caller in TRUSTED[1:] for caller in callers):
        return None
    if callers[0] is GUARD:
        return Call(code, None)
    is_left_out = GUARD in callers or len(callers) > DEPTH or callers[-1] in AROUND
    return None if is_left_out else Call(code, callers[0])


@contextlib.contextmanager
def _traced(trace):
    """On this thread and on new ones."""
    before = sys.gettrace()
    threading.settrace(trace)
    sys.settrace(trace)
    try:
        yield
    finally:
        threading.settrace(None)
        sys.settrace(before)


@contextlib.contextmanager
def finding():
    found = set()

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(KIT) and (call := _call_at(frame)):
            found.add(call)

    with _traced(trace):
        yield found


@contextlib.contextmanager
def failing(target):
    """Every such call raises. The event is set at the first."""
    happened, callee = threading.Event(), target.callee

    def trace(frame, event, argument):
        if frame.f_code is callee and _call_at(frame) == target:
            happened.set()
            sys.setprofile(trace_again)
            raise Injected("on purpose")

    def trace_again(frame, event, argument):
        """Python drops a trace function that has raised."""
        sys.setprofile(None)
        sys.settrace(trace)

    with _traced(trace):
        yield happened
        callee = None
