"""Says which function was traced or compiled again, and which argument made it so."""

import weakref
from typing import Any, Literal, NamedTuple

import tensorflow as tf
from tensorflow.python.util import nest

from uplift_nb._core.compiles import RECOMPILED
from uplift_nb._core.measurements import Compile, CompileCause
from uplift_nb._core.source import Source
from uplift_nb._frameworks.tensorflow.graph_facts import Facts, facts_of
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed
from uplift_nb._frameworks.user_functions import user_source
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import Compiled
from uplift_nb._recorder.stream import Events

# XLA takes longer than this for even the smallest training step.
SHORTEST_XLA_COMPILE_S = 0.05


class _Argument(NamedTuple):
    text: str  # a tensor's type and shape, or a Python value's type. Never the value: it is saved
    is_tensor: bool
    fingerprint: int = 0  # differs where the Python values do


class GraphCall(NamedTuple):
    function: Any
    concrete: Any
    inputs: list[Any]
    feed: Feed | None  # that it fetched from
    start: float
    end: float
    trace_s: float
    trains: bool


def may_compile(facts: Facts, inputs: list[Any], seconds: float) -> bool:
    """For a call under XLA. False if it had the shapes of the call before."""
    if facts.fetches and seconds > SHORTEST_XLA_COMPILE_S:
        return True
    if facts.varying_inputs and facts.latest_shapes is None:
        return True
    for position, index in enumerate(facts.varying_inputs):
        if inputs[index]._shape_tuple() != facts.latest_shapes[position]:
            return True
    return False


class CompileWatcher:
    def __init__(self) -> None:
        self._signatures: weakref.WeakKeyDictionary[ActiveRun, dict[Source, dict[str, _Argument]]]
        self._signatures = weakref.WeakKeyDictionary()

    def note(self, events: Events, run: ActiveRun, call: GraphCall) -> None:
        function, concrete, inputs, feed, start, end, trace_s, trains = call
        own = user_source(getattr(function, "python_function", None))

        def add(
            kind: Literal["trace", "xla"],
            cause: CompileCause,
            change: str,
            argument: str | None,
            suspected: bool = False,
        ) -> None:
            timing = end - start, trace_s, trains, suspected
            event = Compile(start, kind, source(), cause, change, argument, *timing, "TensorFlow")
            events.emit(Compiled(event))

        def source() -> Source:
            return own or run.facts.step_source

        if trains and not events.tracker.calls and run.facts.step_source.function is None:
            run.facts.step_source = source()
        facts = facts_of(concrete)
        if trace_s:
            signatures = self._signatures.setdefault(run, {})
            before, now = signatures.get(source()), _signature(concrete)
            signatures[source()] = now
            is_new = function.experimental_get_tracing_count() <= 2
            if own or events.fit or not is_new:
                add("trace", *_difference(before, now, is_new))
            elif trains and events.recompiles:
                own = events.recompiles.popleft()
                add("trace", "recompiled", RECOMPILED, None)
            else:  # a library's step, for another model
                add("trace", *_difference(None, now, is_new))
        if not facts.xla:
            return
        if feed is None and facts.varying_inputs:
            change = _new_input_shape(facts, concrete, inputs)
            if change and not trace_s:
                add("xla", "shape", *change)
        elif feed and feed.shapes_vary and end - start > SHORTEST_XLA_COMPILE_S:
            is_new_size = _has_new_size(facts, feed)
            if is_new_size is not False and not trace_s:
                change = "the batch changed shape", "data"
                add("xla", "shape", *change, suspected=is_new_size is None)


def _signature(concrete: Any) -> dict[str, _Argument]:
    args, kwargs = concrete.structured_input_signature
    named = {**dict(zip(concrete.function_type.parameters, args, strict=False)), **kwargs}
    signature = {}
    for name, argument in named.items():
        for path, value in nest.flatten_with_tuple_paths(argument):
            signature[name + "".join(f"[{key!r}]" for key in path)] = _describe(value)
    return signature


def _describe(value: Any) -> _Argument:
    if isinstance(value, tf.TensorSpec):
        return _Argument(f"{value.dtype.name} {value.shape}", True)
    if isinstance(value, tf.TypeSpec):
        return _Argument(f"{type(value).__name__} {getattr(value, 'shape', '')}".strip(), True)
    is_plain = value is None or isinstance(value, int | float | str)
    return _Argument(type(value).__name__, False, hash(repr(value)) if is_plain else id(value))


def _difference(
    before: dict[str, _Argument] | None, now: dict[str, _Argument], is_new_function: bool
) -> tuple[CompileCause, str, str | None]:
    if before is None:
        return "first", "its first call", None
    for name, new in now.items():
        old = before.get(name)
        if old is None:
            argument = name.partition("[")[0]
            return "value", f"`{argument}` changed in length or structure", argument
        if old != new and old.text == new.text:
            return "value", f"`{name}`, a Python {new.text}, changed its value", name
        if old != new:
            cause: CompileCause = "shape" if new.is_tensor and old.is_tensor else "value"
            return cause, f"`{name}` changed from {old.text} to {new.text}", name
    if is_new_function:
        return "recreated", "the tf.function itself is created anew", None
    return "value", "an argument that is a Python object changed", None


def _new_input_shape(facts: Facts, concrete: Any, inputs: list[Any]) -> tuple[str, str] | None:
    """XLA compiles a trace again for every shape that the trace leaves open."""
    shapes = tuple([inputs[index]._shape_tuple() for index in facts.varying_inputs])
    before, facts.latest_shapes = facts.latest_shapes, shapes
    if shapes in facts.compiled_for:
        return None
    facts.compiled_for.add(shapes)
    names = [name for name, argument in _signature(concrete).items() if argument.is_tensor]
    for index, old, new in zip(facts.varying_inputs, before or (), shapes, strict=False):
        if old != new:
            name = names[index] if index < len(names) else "an argument"
            return f"`{name}` changed shape from {old} to {new}", name
    return None


def _has_new_size(facts: Facts, feed: Feed) -> bool | None:
    """Python never sees a batch that the graph fetches, but tf.data counts its bytes.

    None if the size is unknown, because the count was not read after the call before.
    """
    output = feed.output()
    before, facts.latest_output = facts.latest_output, output and (feed.serial, *output)
    if output is None:
        return None
    if output[0] == 1:
        before = (feed.serial, 0, 0)
    if before is None or before[:2] != (feed.serial, output[0] - 1):
        return None
    size = output[1] - before[2]
    is_new = size not in facts.compiled_for
    facts.compiled_for.add(size)
    return is_new
