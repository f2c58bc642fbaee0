"""All patching goes through here, so that all of it can be undone."""

from collections.abc import Callable, Mapping
from threading import get_ident
from time import perf_counter
from types import CellType
from typing import Any

from uplift_nb._core.source import hide_frame
from uplift_nb._recorder import resting
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

Function = Callable[..., Any]
Args = tuple[Any, ...]
Before = Callable[[Events, Args, dict[str, Any]], Any]
# It gets the context, the result or the error, and the call's start and end.
After = Callable[[Events, Any, Any, float, float], None]

_NOTHING_KNOWN: Mapping[int, Any] = {}
_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Function]] = []
        self.on_undo: list[Callable[[], None]] = []  # for hooks that a framework itself registers

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """`owner` is a module, an object, a closure's cell, or a class.

        A method is wrapped in the class that defines it. There pickle finds it by its name, and
        it hides no wrapper that another library adds later.
        """
        if isinstance(owner, type):
            owner = next(kind for kind in owner.__mro__ if name in vars(kind))
        original = getattr(owner, name)
        wrapper = resting.disguise(make_wrapper(original), original)
        resting.wrappers.add(wrapper)
        self._made.append((owner, name, _own(owner, name), wrapper))
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        while self.on_undo:
            self.on_undo.pop()()
        while self._made:
            owner, name, original, wrapper = self._made.pop()
            if _own(owner, name) is not wrapper:
                continue  # another library has wrapped ours, which now only passes calls on
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _own(owner: Any, name: str) -> Any:
    return owner.cell_contents if type(owner) is CellType else vars(owner).get(name, _INHERITED)


def observer(
    session: Session,
    after: After | None,
    *,
    before: Before | None = None,
    failed: After | None = None,
    known: Mapping[int, Any] = _NOTHING_KNOWN,
    is_inner: bool = False,
    probe: str = "step timing",
) -> Callable[[Function], Function]:
    """Makes a wrapper that times a call and reports it. Arguments, results and errors pass through.

    `before` declines with None, or returns a context that `after` or `failed` then gets. Without
    it, the context is the positional arguments. `known` holds contexts by the id of the first
    argument, and saves calling `before`.

    A reported call mutes the calls inside it. An inner one is reported even so, and mutes nothing.
    A fault in any of the three functions turns `probe` off.
    """
    threads, faults, off = session.threads, session.faults, session.faults.off

    def make_wrapper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            events = threads.get(get_ident()) or session.events()
            was_muted, context = events.is_muted, None
            if (is_inner or (session.recorders and not was_muted)) and probe not in off:
                try:
                    context = (
                        (args and known.get(id(args[0]))) or before(events, args, kwargs)
                        if before
                        else args
                    )
                except Exception as fault:
                    faults.turn_off(probe, fault)
            start = perf_counter()
            try:
                events.is_muted = was_muted or (context is not None and not is_inner)
                result = original(*args, **kwargs)
            except BaseException as error:
                if failed and context is not None:
                    try:
                        failed(events, context, error, start, perf_counter())
                    except Exception as fault:
                        faults.turn_off(probe, fault)
                hide_frame(error)
                raise
            else:
                if after and context is not None:
                    try:
                        after(events, context, result, start, perf_counter())
                    except Exception as fault:
                        faults.turn_off(probe, fault)
                return result
            finally:
                events.is_muted = was_muted

        return wrapper

    return make_wrapper
