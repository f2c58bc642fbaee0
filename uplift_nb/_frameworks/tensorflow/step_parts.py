"""Reads a step's graph once, for the parts that are known to be slow."""

import sys
import weakref
from collections.abc import Callable, Iterator
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source, is_user_file, source_at
from uplift_nb._frameworks.tensorflow import python_calls
from uplift_nb._frameworks.tensorflow.graph_facts import (
    PRODUCTS,
    inner_graph,
    is_gradient,
    nodes_in,
)
from uplift_nb._frameworks.user_functions import library_name, user_source

# Fewer copies than this of a layer's ops are no loop.
FEWEST_TURNS = 12
_STRING_OPS = (
    "StringSplit",
    "StringLower",
    "StaticRegexReplace",
    "StringToHash",
    "LookupTableFind",
)
_CHECKING_MODE = ("tf.debugging.enable_check_numerics()",)
_SLICES = ("StridedSlice", "GatherV2")
_BRANCHES = {"f", "then_branch", "else_branch", "body"}

_known: "weakref.WeakKeyDictionary[Any, tuple[list[StepPart], list[str]]]"
_known = weakref.WeakKeyDictionary()


def read_step(concrete: Any) -> Callable[[int], list[StepPart]]:
    """Call after the first step. The result takes the number of steps so far."""
    if concrete not in _known:
        _known[concrete] = _read_parts_and_tokens(concrete.graph)
    parts, tokens = _known[concrete]
    timed = []
    for token in tokens:
        function = script_ops._py_funcs.get(token)
        name = library_name(getattr(function, "_func", function))
        clock = python_calls.clocks.setdefault(token, python_calls.Clock())
        timed.append((user_source(function) or Source(name), clock, clock.wall_s, clock.cpu_s))

    def after(steps: int) -> list[StepPart]:
        totals: dict[Source, tuple[float, float]] = {}
        for source, clock, wall_s, cpu_s in timed if steps > 1 else ():
            before = totals.get(source, (0.0, 0.0))
            totals[source] = before[0] + clock.wall_s - wall_s, before[1] + clock.cpu_s - cpu_s
        return parts + [
            StepPart("python", source, wall_s=wall_s / (steps - 1), cpu_s=cpu_s / (steps - 1))
            for source, (wall_s, cpu_s) in totals.items()
        ]

    return after


def _read_parts_and_tokens(graph: Any) -> tuple[list[StepPart], list[str]]:
    """The tokens are those of the Python functions that it calls."""
    nodes = list(nodes_in(graph))
    if any("Dataset" in kind for kind, _, _ in nodes):
        return [], []  # a whole pipeline is inside, whose ops are not the model's
    tokens = [token for kind, _, node in nodes if (token := python_calls.token_of(kind, node))]
    parts = list(dict.fromkeys(_read(graph, _batch_size(graph))))
    # The user's own `check_numerics` is an op of another type.
    if checks := sum(kind == "CheckNumericsV2" for kind, _, _ in nodes):
        parts.append(StepPart("debugging", Source(), checks, settings=_CHECKING_MODE))
    return parts, tokens


def _batch_size(graph: Any) -> int | None:
    passed = graph.inputs[: len(graph.inputs) - len(graph.captures)]
    return next((tensor.shape[0] for tensor in passed if tensor.shape.rank), None)


def _read(graph: Any, batch: int | None) -> Iterator[StepPart]:
    for op in graph.get_operations():
        if is_gradient(op.name):
            continue
        if op.type.startswith(PRODUCTS) and op.outputs[0].dtype == tf.float16:
            yield StepPart("float16", Source())
        elif op.type.startswith(_STRING_OPS):
            yield StepPart("string ops", _find_author(op))
        elif op.type == "Unpack" and op.get_attr("axis") == 0 and len(op.outputs) == batch:
            if batch >= FEWEST_TURNS:
                yield StepPart("example loop", _find_author(op), ops=_ops_in_a_turn(op))
        elif op.type.endswith(("PartitionedCall", "If", "While")):
            for name in _BRANCHES & set(op.node_def.attr):
                if (inner := inner_graph(op, name)) is not None:
                    yield from _read_inner(op, inner, batch, is_loop=name == "body")


def _read_inner(op: Any, inner: Any, batch: int | None, *, is_loop: bool) -> Iterator[StepPart]:
    nodes = list(nodes_in(inner))
    # A loop with gradients in it goes over several steps. One that a gradient passes through is
    # rewritten to keep its values, with ops that are also named after the gradient.
    has_gradients = any(is_gradient(name) for _, name, _ in nodes)
    if not is_loop or (has_gradients and not inner.name.endswith("_rewritten")):
        yield from _read(inner, _batch_size(inner) if batch is None and not is_loop else batch)
    elif not any("rnn" in frame.filename.rpartition("src")[2] for frame in op.traceback):
        ops = sum(kind not in ("Placeholder", "Const", "Identity") for kind, _, _ in nodes)
        kind: Any = "example loop" if _loops_over_batch(op, inner, batch) else "loop"
        yield StepPart(kind, _find_author(op), ops=ops)


def _loops_over_batch(op: Any, body: Any, batch: int | None) -> bool:
    """It takes a tensor apart along a first axis that is as long as the batch."""
    sliced = [part.op.inputs[0] for part in op.inputs if part.op.type == "TensorListFromTensor"]
    if not sliced:
        indexed = (each.inputs[0] for each in body.get_operations() if each.type in _SLICES)
        captured = {id(inner): outer for outer, inner in body.captures}
        sliced = [captured[id(tensor)] for tensor in indexed if id(tensor) in captured]
        # Only a loop's own counter, as the first index, takes one example.
        sliced = [tensor for tensor in sliced if _is_indexed_first(tensor, body)]
    return any(
        tensor.shape.rank and tensor.shape[0] in (None, batch) and tensor.op.type != "Transpose"
        for tensor in sliced
    )


def _is_indexed_first(tensor: Any, body: Any) -> bool:
    [inner] = [inner for outer, inner in body.captures if outer is tensor]
    return any(
        each.get_attr("shrink_axis_mask") == 1
        if each.type == "StridedSlice"
        else each.type == "GatherV2" and tf.get_static_value(each.inputs[2]) == 0
        for each in inner.consumers()
    )


def _ops_in_a_turn(unpack: Any) -> float:
    """Of a loop that Python ran while tracing: those that only its first example reaches."""

    def reached(tensor: Any) -> set[Any]:
        found, waiting = set(), list(tensor.consumers())
        while waiting:
            if (op := waiting.pop()) not in found:
                found.add(op)
                waiting += [later for output in op.outputs for later in output.consumers()]
        return found

    return len(reached(unpack.outputs[0]) - reached(unpack.outputs[1])) or nan


def _find_author(op: Any) -> Source:
    """The user's innermost line that made the op, with the class of the layer around it."""
    frames, layers = list(op.traceback)[::-1], list(_layer_classes())
    own = next((frame for frame in frames if is_user_file(frame.filename)), None)
    around = (
        name
        for frame in frames
        for name, code in layers
        if frame.filename == code.co_filename
        and any(line == frame.lineno for *_, line in code.co_lines())
    )
    layer = next((name for name in around if name != "Lambda"), None)
    return source_at(own.filename, own.lineno, layer or own.name) if own else Source(layer)


def _layer_classes() -> Iterator[tuple[str, Any]]:
    """Each one that is no model, with the code of its own `call`."""
    for keras in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
        waiting = [keras.layers.Layer]
        while waiting:
            kind = waiting.pop()
            waiting += kind.__subclasses__()
            code = getattr(vars(kind).get("call"), "__code__", None)
            if code and (is_user_file(code.co_filename) or not issubclass(kind, keras.Model)):
                yield kind.__qualname__, code
