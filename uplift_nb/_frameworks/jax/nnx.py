"""Counts the Python in `nnx.jit`, which takes a model apart for each call, as the step's."""

from dataclasses import replace
from typing import Any

from flax.nnx.transforms import compilation

from uplift_nb._core.source import innermost, user_stack
from uplift_nb._frameworks.jax.hooks import PerThread
from uplift_nb._frameworks.jax.watcher import Watcher
from uplift_nb._recorder.events import HostTime
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# Up to this much is a step's fixed cost, as Keras's is. More, for a large model, is host time.
FIXED_COST_S = 4e-3


def install(session: Session, patches: Patches, thread: PerThread) -> None:
    def calling(events: Events, args: Args, kwargs: Any) -> Watcher | None:
        watcher = thread.watcher
        if watcher.is_inside or watcher.wrapped is not None:
            return None
        watcher.wrapped = []
        return watcher

    def called(events: Events, watcher: Watcher, result: Any, start: float, end: float) -> None:
        calls, watcher.wrapped = watcher.wrapped or [], None
        for call, inner_start, inner_end in calls:
            if len(calls) == 1:
                before_s, after_s = inner_start - start, end - inner_end
                kept = min(FIXED_COST_S / (before_s + after_s), 1.0)
                inner_start, inner_end = inner_start - kept * before_s, inner_end + kept * after_s
                if kept < 1:
                    source = replace(innermost(user_stack()), function="nnx.jit")
                    events.emit(HostTime(start, (1 - kept) * (before_s + after_s), "code", source))
            watcher.note_call(events, call, inner_start, inner_end)

    noting = observer(session, called, before=calling, failed=called, is_inner=True)
    for name, kind in vars(compilation).items():
        if "Jit" in name and name.endswith("Wrapped") and kind.__module__ == compilation.__name__:
            patches.wrap(kind, "__call__", noting)
