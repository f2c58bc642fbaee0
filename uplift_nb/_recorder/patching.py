"""All patching goes through here, so that all of it can be undone."""

import functools
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import CellType
from typing import Any

from uplift_nb._recorder.hub import Hub, Watch

Function = Callable[..., Any]
Before = Callable[[Watch, tuple[Any, ...]], bool]
After = Callable[[Watch, tuple[Any, ...], Any, float, float], None]
Failed = Callable[[Watch, tuple[Any, ...], BaseException, float, float], None]

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Function]] = []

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
        wrapper = functools.wraps(original)(make_wrapper(original))
        # Keeps AutoGraph from rewriting the wrapper when it is called inside a tf.function.
        wrapper.autograph_artifact__ = None  # type: ignore[attr-defined]
        self._made.append((owner, name, _own(owner, name), wrapper))
        setattr(owner, name, wrapper)

    def undo(self) -> None:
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


def hide_frame(error: BaseException) -> None:
    """Call before a bare `raise`, to leave the calling wrapper out of the user's traceback.

    Python 3.10 keeps the frame all the same.
    """
    if error.__traceback__ and error.__traceback__.tb_next:
        error.__traceback__ = error.__traceback__.tb_next


def observer(
    hub: Hub,
    after: After | None,
    *,
    before: Before | None = None,
    failed: Failed | None = None,
    keywords: bool = False,
) -> Callable[[Function], Function]:
    """Makes a wrapper that times a call and reports it, unless `before` declines.

    Calls made inside it are not reported. Arguments, results and exceptions pass through.
    With `keywords`, `after` gets the keyword arguments too, as one last argument.
    """
    watches, faults, off = hub.watches, hub.faults, hub.faults.off

    def make_wrapper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            watch = watches.get(get_ident()) or hub.watch()
            observed = bool(hub.recorders) and not watch.busy and "step timing" not in off
            if observed and before:
                try:
                    observed = before(watch, args)
                except Exception as fault:
                    observed = False
                    faults.turn_off("step timing", fault)
            was_busy = watch.busy
            start = perf_counter()
            try:
                watch.busy = was_busy or observed
                result = original(*args, **kwargs)
            except BaseException as error:
                if observed and failed:
                    faults.guard("step timing", failed, watch, args, error, start, perf_counter())
                hide_frame(error)
                raise
            else:
                if observed and after:
                    try:
                        after(
                            watch,
                            (*args, kwargs) if keywords else args,
                            result,
                            start,
                            perf_counter(),
                        )
                    except Exception as fault:
                        faults.turn_off("step timing", fault)
                return result
            finally:
                watch.busy = was_busy

        return wrapper

    return make_wrapper
