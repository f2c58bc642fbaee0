"""Notes each time that `torch.compile` compiles, and which guard made it."""

import re
import threading
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from types import CodeType
from typing import Any
from weakref import WeakSet

from torch._dynamo import convert_frame, eval_frame, trace_rules

from uplift_nb._core.measurements import Compile, CompileCause
from uplift_nb._core.source import hide_frame, innermost, is_user_file, source_of, user_stack
from uplift_nb._frameworks.torch.steps import Steps
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

LONGEST_GUARD = 120
_PROBE = "compile tracking"
_RESET = "its compiled code had been thrown away, as by `torch.compiler.reset()`"
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+?)_at_\d+")
_SIZE = re.compile(r"tensor '(.+?)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)")
# Validation needs a version of its own, once.
_MODE = re.compile(r"GLOBAL_STATE|\.training\b|requires_grad|dispatch key")
_SHAPE = re.compile(r"\.size\(\)|\.stride\(\)|(size|stride|rank) mismatch|^len\(")
_IDENTITY = re.compile(r"___check_(?:obj|type)_id\((.+?), \d+\)")
_COMPARED = re.compile(r"(.+?) (?:==|is) ")


class _Reasons(threading.local):
    latest: list[str] | None = None


def install(session: Session, patches: Patches, steps: Steps) -> None:
    trace_rules.add("uplift_nb")  # or it would compile our hooks along with the user's step
    reasons, compiled_before = _Reasons(), WeakSet[CodeType]()
    observe = partial(observer, session, is_inner=True, probe=_PROBE)

    @cache
    def watch_entries() -> None:
        """Every optimizer passes this function too, so it is left alone until it matters."""
        patches.wrap(eval_frame, "_maybe_set_eval_frame", partial(_note_entries, steps))

    if convert_frame.output_codes.seen:
        watch_entries()

    def compiling(events: Events, args: Args, kwargs: Any) -> CodeType:
        watch_entries()
        steps.note_compiled_code()
        reasons.latest = None
        code: CodeType = args[0]
        return code

    def explained(events: Events, args: Args, found: list[str], start: float, end: float) -> None:
        reasons.latest = found

    def compiled(events: Events, code: CodeType, result: Any, start: float, end: float) -> None:
        if session.recorders:
            event = _describe(code, reasons.latest, end, end - start)
            if reasons.latest is None and code in compiled_before:
                event = replace(event, cause="recompiled", change=_RESET)
            compiled_before.add(code)
            steps.threads[events].add_compile(event)

    def failed(events: Events, code: CodeType, error: Any, start: float, end: float) -> None:
        if session.recorders and "recompile limit" in str(error):
            event = _describe(code, reasons.latest, end, end - start)
            steps.threads[events].add_compile(replace(event, gave_up=True))

    patches.wrap(convert_frame, "get_and_maybe_log_recompilation_reasons", observe(explained))
    patches.wrap(convert_frame, "_compile", observe(compiled, before=compiling, failed=failed))
    patches.wrap(eval_frame.OptimizedModule, "__call__", partial(_report_calls, steps))


def _note_entries(steps: Steps, original: Function) -> Function:
    def wrapper(callback: Any) -> Any:
        if callback:
            steps.note_compiled_code()
        return original(callback)

    return wrapper


def _report_calls(steps: Steps, original: Function) -> Function:
    """In place of the global hook, which a compiled model must not meet."""
    guard = steps.session.faults.guard

    def wrapper(module: Any, *args: Any, **kwargs: Any) -> Any:
        start, step = perf_counter(), steps.find_step()
        steps.note_compiled_code()
        is_own = step and step.run and guard(_PROBE, steps.begin_call, step, module, args, start)
        try:
            return original(module, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if is_own:
                guard(_PROBE, steps.end_call, step, module, args, start)

    return wrapper


def _describe(code: CodeType, reasons: list[str] | None, end: float, seconds: float) -> Compile:
    name = _RESUMED.sub(r"\1", getattr(code, "co_qualname", code.co_name))
    is_own = is_user_file(code.co_filename)
    source = source_of(code, function=name) if is_own else innermost(user_stack())
    cause, change, argument = explain(reasons)
    event = Compile(end, "trace", source, cause, change, argument, seconds, seconds)
    return replace(event, framework="PyTorch")


def explain(reasons: list[str] | None) -> tuple[CompileCause, str, str | None]:
    """The cause, the change in words, and what changed. There is a reason for each version.

    The values that a guard compares with are the user's data, and are left out.
    """
    if reasons is None:
        return "first", "its first call", None
    guards = [re.sub(r"^\d+/\d+: ", "", each).partition("  #")[0].strip() for each in reasons]
    guards = [guard.partition("\n")[0] for guard in guards if not _MODE.search(guard)]
    if reasons and not guards:
        return "first", "its first call in another mode, as for validation", None
    guard = guards[0] if guards else ""
    if size := _SIZE.search(guard):
        if "._parameters[" in size[1]:
            return "recompiled", "it was given a new model, whose weights have other shapes", None
        change = f"dimension {size[2]} of `{size[1]}` changed from {size[3]} to {size[4]}"
        return "shape", f"a guard failed, since {change}", size[1]
    if _SHAPE.search(guard):
        return "shape", f"the guard `{guard[:LONGEST_GUARD]}` failed", None
    if found := _IDENTITY.match(guard):
        return "recreated", f"a guard failed, since `{found[1]}` is a new object", found[1]
    if found := _COMPARED.match(guard):
        name = re.sub(r"^G\['(\w+)'\]", r"\1", found[1])[:LONGEST_GUARD]
        return "value", f"the guard on the value of `{name}` failed", name
    return "value", "one of its guards failed", None
