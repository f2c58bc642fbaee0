"""Says from a thread's stack what it is doing."""

import inspect
from collections.abc import Mapping, Set
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from uplift_nb._core.source import Source, frames_from, is_user_file, source_of
from uplift_nb._recorder.events import HostKind
from uplift_nb._recorder.probes import Probes, Role

_LOADER_METHODS = {"__getitem__", "__next__"}

Activity = Literal["input", "step", "validation", "host"]
Frameworks = Mapping[str, Probes]  # by module


class Stall(NamedTuple):
    """A run that has made no step for a while."""

    seconds: float
    activity: Activity
    source: Source  # the user's innermost code on the training thread
    elsewhere: Source | None  # the user's code that the framework runs for it on another thread


def find_host_owner(
    frame: FrameType, loop: Set[CodeType], frameworks: Frameworks
) -> tuple[HostKind, Source] | None:
    """For a loop between its steps. `loop` is the code that holds the loop itself."""
    stack = list(frames_from(frame))
    if "model" in _roles(stack, frameworks):
        return "model", Source()
    own = [
        f
        for f in stack
        if is_user_file(f.f_code.co_filename)
        and (f.f_code in loop or not f.f_code.co_name.endswith(("comp>", "<genexpr>", "<lambda>")))
    ]
    for candidate in reversed(own):
        code = candidate.f_code
        if code not in loop and (
            code.co_flags & inspect.CO_GENERATOR or code.co_name in _LOADER_METHODS
        ):
            return "loader", source_of(code)
    return ("code", source_of(own[0].f_code, own[0].f_lineno)) if own else None


def describe_stall(
    seconds: float, frames: Mapping[int, FrameType], thread: int, frameworks: Frameworks
) -> Stall:
    stack = list(frames_from(frames.get(thread)))
    activity = _activity({frame.f_code.co_name for frame in stack}, _roles(stack, frameworks))
    others = (list(frames_from(frame)) for other, frame in frames.items() if other != thread)
    loading = (_innermost(each) for each in others if "worker" in _roles(each, frameworks))
    elsewhere = None if activity == "host" else next(filter(None, loading), None)
    return Stall(seconds, activity, _innermost(stack) or Source(), elsewhere)


def _roles(stack: list[FrameType], frameworks: Frameworks) -> set[Role | None]:
    modules = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in stack)
    return {
        frameworks[module].role_of(frame.f_code)
        for module, frame in zip(modules, stack, strict=True)
        if module in frameworks
    }


def _activity(names: set[str], roles: set[Role | None]) -> Activity:
    """The names are those that frameworks and users alike give such functions."""
    if "evaluate" in names:
        return "validation"
    if any(name.startswith("on_") for name in names) or "predict" in names:
        return "host"
    if "input" in roles or names & _LOADER_METHODS:
        return "input"
    return "step" if "step" in roles or "train_step" in names else "host"


def _innermost(stack: list[FrameType]) -> Source | None:
    own = (frame for frame in stack if is_user_file(frame.f_code.co_filename))
    return next((source_of(frame.f_code, frame.f_lineno) for frame in own), None)
