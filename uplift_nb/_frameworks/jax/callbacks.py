"""Times the Python functions that a compiled step calls back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import thread_time
from typing import Any

from jax._src import callback, debugging

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events


@dataclass
class _Clock:
    calls: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0


_by_id: dict[int, _Clock] = {}  # of the callbacks in open runs
PRINTS = 0  # stands for the ids of those of `jax.debug.print`, which a jaxpr does not hold


def install(session: Session, patches: Patches) -> None:
    def calling(events: Events, args: Args, kwargs: Any) -> tuple[_Clock, float] | None:
        is_debugging = "effect" in kwargs
        clock = _by_id.get(id(kwargs.get("callback"))) or (is_debugging and _by_id.get(PRINTS))
        return (clock, thread_time()) if clock else None

    def called(events: Events, began: Any, result: Any, start: float, end: float) -> None:
        clock, cpu_s = began
        clock.calls += 1
        clock.wall_s += end - start
        clock.cpu_s += thread_time() - cpu_s

    timing = observer(session, called, before=calling, is_inner=True, probe="reading the step")
    patches.wrap(callback, "pure_callback_impl", timing)
    patches.wrap(callback, "io_callback_impl", timing)
    patches.wrap(debugging.debug_callback_p, "impl", timing)


def time(run: ActiveRun, callbacks: Mapping[int, Source]) -> Callable[[int], Iterator[StepPart]]:
    """`callbacks` are by the id of JAX's object around each. The result takes the steps so far."""
    clocks = {source: _Clock() for source in callbacks.values()}
    _by_id.update({key: clocks[source] for key, source in callbacks.items()})
    first_step = run.log.batches

    def forget() -> None:
        for key in callbacks:
            _by_id.pop(key, None)

    run.on_close.append(forget)

    def read(steps: int) -> Iterator[StepPart]:
        for source, clock in clocks.items():
            if clock.calls and (timed := steps - first_step) > 0:
                yield StepPart(
                    "python", source, wall_s=clock.wall_s / timed, cpu_s=clock.cpu_s / timed
                )

    return read
