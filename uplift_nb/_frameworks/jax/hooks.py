"""Sees every call of a jitted function, whenever it was jitted.

All of them, `jax.numpy`'s too, are objects of one type, whose `__call__` is wrapped here. The
objects stay JAX's own, so they lower, pickle, donate and hit their caches as ever.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

import jax
from jax._src import compiler, core, lib, pjit, source_info_util, traceback_util
from jax._src.interpreters import ad

from uplift_nb._core.source import hide_frame
from uplift_nb._frameworks.jax import callbacks, functions
from uplift_nb._frameworks.jax.watcher import Watcher
from uplift_nb._recorder import patching
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

_HAS_VECTORCALL = 1 << 11
_WORDS_BEFORE_FLAGS = 21  # in a type object of Python 3.10 and 3.11


class PerThread(threading.local):
    def __init__(self, session: Session) -> None:
        self.watcher = Watcher(session)


def install(session: Session, patches: Patches, thread: PerThread) -> None:
    # JAX names the innermost frame that is not its own as the origin of an op.
    for file in (__file__, patching.__file__):
        source_info_util.register_exclusion(file)
        traceback_util.register_exclusion(file)

    watching = _make_watch(session, thread)
    # Up to JAX 0.7, `pmap` makes objects of another type.
    mapped = getattr(lib._jax, "PmapFunction", None)
    for kind in filter(None, (lib._jax.PjitFunction, mapped)):
        patches.wrap(kind, "__call__", watching)
        _heed_call_method(kind, patches)
    patches.wrap(jax.stages.Compiled, "__call__", watching)

    def differentiating(events: Events, args: Args, kwargs: Any) -> Args | None:
        watcher = thread.watcher
        watcher.differentiated_at = perf_counter()
        is_eager = session.recorders and not watcher.is_inside and core.trace_state_clean()
        return args if is_eager and watcher.begin_eager_gradient(events, args) else None

    def differentiated(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        thread.watcher.end_eager_gradient(events, end)

    def compiled(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        thread.watcher.note_compile(events, start, end)

    def jitted(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        functions.note_origin(args[0])

    gradients = observer(
        session, differentiated, before=differentiating, failed=differentiated, is_inner=True
    )
    patches.wrap(ad, "linearize", gradients)
    for owner, name, note in (
        (compiler, "compile_or_get_cached", compiled),
        (pjit, "_cpp_pjit", jitted),
    ):
        noting = observer(session, note, is_inner=True, probe="compile tracking")
        session.faults.guard("compile tracking", patches.wrap, owner, name, noting)
    session.faults.guard("reading the step", callbacks.install, session, patches)


def _make_watch(session: Session, thread: PerThread) -> Callable[[Function], Function]:
    """This is `observer`, cut down: outside `jit`, every single op comes through here."""
    threads, faults, off = session.threads, session.faults, session.faults.off
    ops, is_jit_off = functions.ops, jax._src.config.disable_jit
    context, eval_trace = core.trace_ctx, core.eval_trace

    def make_wrapper(original: Function) -> Function:
        def watch(*args: Any, **kwargs: Any) -> Any:
            watcher, events, function = thread.watcher, threads.get(get_ident()), args[0]
            if (
                (
                    id(function) in ops
                    and not (watcher.follows_ops or watcher.queue_meter)
                    and not (events and events.is_marking)
                )
                or watcher.is_inside
                or not session.recorders
                or "step timing" in off
                or context.trace is not eval_trace
                or (is_jit_off.value and not functions.is_op(function))
            ):
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
            events = events or session.events()
            was_muted, result = events.is_muted, None
            if watcher.results.unchecked:
                faults.guard("device timing", watcher.results.check)
            watcher.is_inside = events.is_muted = True
            start = perf_counter()
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                end = perf_counter()
                events.is_muted, called = was_muted, (function, args[1:], kwargs, result)
                try:
                    if watcher.wrapped is None:
                        watcher.note_call(events, called, start, end)
                    else:
                        watcher.wrapped.append((called, start, end))
                except Exception as fault:
                    faults.turn_off("step timing", fault)
                finally:
                    watcher.is_inside = False
            return result

        return watch

    return make_wrapper


def _heed_call_method(kind: type, patches: Patches) -> None:
    """Python calls objects of this type by a shortcut, which goes past `__call__`.

    From 3.12 on, it turns the shortcut off when `__call__` is assigned. This does the same before.
    """
    if sys.version_info < (3, 12):
        address = id(kind) + _WORDS_BEFORE_FLAGS * ctypes.sizeof(ctypes.c_void_p)
        flags = ctypes.c_ulong.from_address(address)
        if flags.value != kind.__flags__:
            raise RuntimeError("this Python lays its types out in an unknown way")
        shortcut = flags.value & _HAS_VECTORCALL
        flags.value &= ~shortcut

        def restore() -> None:
            flags.value |= shortcut

        patches.on_undo.append(restore)
