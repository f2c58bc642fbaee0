"""Reads a step's graph once, for the parts that are known to be slow."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops
from tensorflow.python.ops.handle_data_util import get_resource_handle_data

from uplift_nb._core.observations import FEW_ROWS, LARGE_TABLE, StepPart
from uplift_nb._core.source import Source, is_user_file, source_at
from uplift_nb._frameworks import keras_versions
from uplift_nb._frameworks.tensorflow import python_calls
from uplift_nb._frameworks.tensorflow.graph_facts import (
    PRODUCTS,
    inner_graph,
    is_gradient,
    nodes_in,
)
from uplift_nb._frameworks.tensorflow.half_precision import time_trial_layer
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
_LOOKUPS = ("GatherV2", "ResourceGather")
_DENSE_WRITES = ("Assign", "ResourceApply")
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
    ops = list(_ops_in(graph))
    found = *_read(graph, _batch_size(graph)), *_find_dense_updates(ops), *_read_precision(ops)
    parts = list(dict.fromkeys(found))
    # The user's own `check_numerics` is an op of another type.
    if checks := sum(kind == "CheckNumericsV2" for kind, _, _ in nodes):
        parts.append(StepPart("debugging", Source(), checks, settings=_CHECKING_MODE))
    return parts, tokens


def _batch_size(graph: Any) -> int | None:
    passed = graph.inputs[: len(graph.inputs) - len(graph.captures)]
    return next((tensor.shape[0] for tensor in passed if tensor.shape.rank), None)


def _read(graph: Any, batch: int | None) -> Iterator[StepPart]:
    rows = defaultdict[object, list[Any]](list)  # the single examples taken from each tensor
    for op in graph.get_operations():
        if is_gradient(op.name):
            continue
        if op.type.startswith(_STRING_OPS):
            yield StepPart("string ops", _find_author(op))
        elif op.type == "Unpack" and op.get_attr("axis") == 0 and len(op.outputs) == batch:
            rows[op.inputs[0].ref()] += op.outputs
        elif op.type in _SLICES and _takes_one_row(op) and op.inputs[0].shape[:1] == [batch]:
            rows[op.inputs[0].ref()].append(op.outputs[0])
        for name, inner in _inner_graphs(op):
            yield from _read_inner(op, inner, batch, is_loop=name == "body")
    # Python ran these loops, while TensorFlow traced.
    for taken in rows.values():
        if batch and len(taken) >= batch >= FEWEST_TURNS:
            yield StepPart("example loop", _find_author(taken[0].op), ops=_ops_in_a_turn(taken))


def _inner_graphs(op: Any) -> Iterator[tuple[str, Any]]:
    if op.type.endswith(("PartitionedCall", "If", "While")):
        for name in _BRANCHES & set(op.node_def.attr):
            if (inner := inner_graph(op, name)) is not None:
                yield name, inner


def _ops_in(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        yield op
        for _, inner in _inner_graphs(op):
            yield from _ops_in(inner)


def _read_precision(ops: list[Any]) -> Iterator[StepPart]:
    products = [op for op in ops if op.type.startswith(PRODUCTS)]
    if {op.outputs[0].dtype for op in products} == {tf.float64}:
        yield StepPart("float64", Source())
    if not (kinds := {op.type for op in products if op.outputs[0].dtype == tf.float16}):
        return
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        yield time_trial_layer(convolves=any("Conv" in kind for kind in kinds))
    else:
        yield StepPart("float16", Source())


def _find_dense_updates(ops: list[Any]) -> Iterator[StepPart]:
    """A table that is looked up, and then written or differentiated whole. A product needs that."""
    lookups = (op for op in ops if op.type.endswith(_LOOKUPS) and not is_gradient(op.name))
    tables = {size: op for op in lookups if (size := _count_weights(op))}
    if not tables:
        return

    def sizes(kept: Callable[[Any], bool]) -> set[int | None]:
        return {each.shape.num_elements() for op in filter(kept, ops) for each in op.inputs}

    whole = sizes(lambda op: op.type.startswith(_DENSE_WRITES))
    whole |= sizes(lambda op: op.type == "Mul" and is_gradient(op.name))
    for size in tables.keys() & whole - sizes(lambda op: op.type.startswith(PRODUCTS)):
        if (tables[size].outputs[0].shape.num_elements() or 0) < FEW_ROWS * size:
            author = _find_author(tables[size])
            is_keras = author.function == "Embedding"  # whose nearest line of the user's is far off
            yield StepPart("dense update", Source("Embedding") if is_keras else author, size=size)


def _count_weights(lookup: Any) -> int | None:
    """Of the variable that it reads, if that is large."""
    table = lookup.inputs[0]
    if table.dtype == tf.resource:
        shapes = get_resource_handle_data(table).shape_and_type
        size = tf.TensorShape(shapes[0].shape).num_elements() if shapes else None
    else:
        is_variable = table.op.type in ("ReadVariableOp", "Cast", "Identity")
        size = table.shape.num_elements() if is_variable else None
    return size if size and size >= LARGE_TABLE else None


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
    return any(map(_takes_one_row, inner.consumers()))


def _takes_one_row(op: Any) -> bool:
    if op.type == "StridedSlice":
        return bool(op.get_attr("shrink_axis_mask") == 1)
    return bool(op.type == "GatherV2" and tf.get_static_value(op.inputs[2]) == 0)


def _ops_in_a_turn(rows: list[Any]) -> float:
    """Those that only the first example reaches."""

    def reached(tensor: Any) -> set[Any]:
        found, waiting = set(), list(tensor.consumers())
        while waiting:
            if (op := waiting.pop()) not in found:
                found.add(op)
                waiting += [later for output in op.outputs for later in output.consumers()]
        return found

    return len(reached(rows[0]) - reached(rows[1])) or nan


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
    for keras in keras_versions.find_loaded():
        waiting = [keras.layers.Layer]
        while waiting:
            kind = waiting.pop()
            waiting += kind.__subclasses__()
            code = getattr(vars(kind).get("call"), "__code__", None)
            if code and (is_user_file(code.co_filename) or not issubclass(kind, keras.Model)):
                yield kind.__qualname__, code
