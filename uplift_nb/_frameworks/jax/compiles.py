"""Notes each time that XLA compiles, and what made it."""

from dataclasses import replace

from uplift_nb._core.compiles import RECOMPILED
from uplift_nb._core.measurements import Compile, CompileCause
from uplift_nb._core.source import Stack, innermost, user_stack
from uplift_nb._frameworks.jax import arguments
from uplift_nb._frameworks.jax.functions import Jitted
from uplift_nb._recorder.events import Compiled
from uplift_nb._recorder.stream import Events

MOST_LINES = 4096
OP_CHANGE = "code outside `jit` met a new shape, or a new function"


def describe(
    events: Events,
    jitted: Jitted,
    before: arguments.Signature | None,
    start: float,
    compiled_at: float,
    end: float,
) -> Compile:
    """For a call that has compiled. `before` is the signature that it had until then."""
    is_remade, jitted.is_remade = jitted.is_remade, False
    cause: CompileCause = "first"
    change, argument, source = "its first call", None, jitted.source
    # Whether a `fit` has a model that was built again is judged from all runs.
    if before is not None and not (events.fit and is_remade):
        cause, change, argument = arguments.find_change(
            before, jitted.signature or {}, is_remade=is_remade
        )
    if events.fit and events.run:
        source = events.run.facts.step_source
    elif events.recompiles and events.is_muted and events.run:
        source, cause, change = events.recompiles.popleft(), "recompiled", RECOMPILED
    seconds = end - start, compiled_at - start
    return Compile(compiled_at, "xla", source, cause, change, argument, *seconds, framework="JAX")


class OpCompiles:
    """Outside `jit`, each op compiles for each shape. All that do so in one step are one event."""

    def __init__(self) -> None:
        self._first_steps: dict[Stack, float] = {}  # in which each line compiled
        self._latest: tuple[float, Compile] | None = None  # with the start of its step

    def describe(self, step: float, start: float, end: float, *, trains: bool) -> Compiled:
        if len(self._first_steps) > MOST_LINES:
            self._first_steps.clear()
        stack, seconds = user_stack(), end - start
        is_first = self._first_steps.setdefault(stack, step) == step
        earlier = self._latest[1] if self._latest and self._latest[0] == step else None
        if earlier:
            event = replace(
                earlier, call_s=earlier.call_s + seconds, trace_s=earlier.trace_s + seconds
            )
        else:
            cause: CompileCause = "first" if is_first else "shape"
            change = "its first call" if is_first else OP_CHANGE
            event = Compile(
                end,
                "xla",
                innermost(stack),
                cause,
                change,
                None,
                seconds,
                seconds,
                trains,
                framework="JAX",
            )
        self._latest = step, event
        return Compiled(event, replaces_latest=earlier is not None)

    def close(self) -> None:
        """Call when another event follows, which the next one must not replace."""
        self._latest = None
