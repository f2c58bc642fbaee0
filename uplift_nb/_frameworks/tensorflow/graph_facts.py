"""What a traced function does, read once from its graph."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from uplift_nb._core.measurements import Work
from uplift_nb._frameworks.tensorflow import markers, python_calls
from uplift_nb._recorder.events import FORWARD, GRADIENT, UPDATE

PRODUCTS = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum")
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")
_COLLECTIVES = ("CollectiveReduceV2", "CollectiveGatherV2")
_OPTIMIZER_OPS = ("ResourceApply", "ResourceSparseApply")


@dataclass
class Facts:
    level: int
    fetches: bool
    xla: bool
    calls_python: bool
    has_products: bool  # as a model has, and a loader has not
    varying_inputs: tuple[int, ...]  # the inputs whose shape the trace leaves open
    clocks: list[python_calls.Clock]  # of its own Python ops, if it also fetches
    has_collectives: bool
    times_fetches: bool  # it has markers for them
    times_collectives: bool
    hides_collectives: bool  # some have no marker
    key: int = 0  # of its function, once that has been called
    work: Callable[[float], Work | None] | None = None  # by the batch size, once it is estimated
    compiled_for: set[Any] = field(default_factory=set)
    latest_shapes: Any = None
    latest_output: Any = None


facts_by_id: dict[int, Facts] = {}  # of the concrete functions that are alive


def is_gradient(name: str) -> bool:
    return "gradient_tape/" in name or "gradients/" in name


def inner_definitions(graph: Any) -> list[Any]:
    """The functions that the graph calls, at any depth."""
    return [function.cached_definition for function in graph._functions.values()]


def inner_graph(op: Any, attribute: str) -> Any:
    """The graph of a function that the op calls, or None if only its definition is kept."""
    return getattr(op.graph._get_function(op.get_attr(attribute).name), "_cached_graph", None)


def nodes_in(graph: Any) -> Iterator[tuple[str, str, Any]]:
    """The type and name of every op at any depth, with the op or its NodeDef. None is ours."""
    return (node for node in _all_nodes(graph) if markers.SCOPE not in node[1])


def _all_nodes(graph: Any) -> Iterator[tuple[str, str, Any]]:
    for op in graph.get_operations():
        yield op.type, op.name, op
    for definition in inner_definitions(graph):
        for node in definition.node_def:
            yield node.op, node.name, node


def facts_of(concrete: Any) -> Facts:
    facts = facts_by_id.get(id(concrete))
    if facts is None:
        facts = facts_by_id[id(concrete)] = _read(concrete)
        weakref.finalize(concrete, facts_by_id.pop, id(concrete), None)
    return facts


def _read(concrete: Any) -> Facts:
    graph = concrete.graph
    types, tokens, clocks, gradients = Counter[str](), set(), [], False
    for op_type, name, node in _all_nodes(graph):
        types[op_type] += 1
        tokens.add(python_calls.token_of(op_type, node))
        gradients = gradients or is_gradient(name)
        clocks += [name] if op_type == "Timestamp" else []
    writes = any(op_type.startswith(_WRITES) for op_type in types)
    if (
        (gradients and writes)
        or any(op_type.startswith(_OPTIMIZER_OPS) for op_type in types)
        or (writes and _writes_trainable_variable(graph))
    ):
        level = UPDATE
    else:
        level = GRADIENT if gradients else FORWARD
    definitions = [concrete.function_def, *inner_definitions(graph)]
    passed = graph.inputs[: len(graph.inputs) - len(concrete.captured_inputs)]
    fetches = any(op_type.startswith("IteratorGetNext") for op_type in types)
    # A graph that holds a whole pipeline has that pipeline's Python among its own.
    timed = filter(None, tokens) if fetches and not any("Dataset" in t for t in types) else ()
    arrivals = sum(markers.ARRIVAL in name for name in clocks)
    collectives = sum(types[name] for name in _COLLECTIVES)
    return Facts(
        level=level,
        fetches=fetches,
        calls_python=any(tokens),
        has_products=any(op_type.startswith(PRODUCTS) for op_type in types),
        has_collectives=bool(arrivals or collectives),
        times_fetches=any(markers.FETCH in name for name in clocks),
        times_collectives=bool(arrivals),
        hides_collectives=collectives > arrivals,
        clocks=[python_calls.clocks.setdefault(token, python_calls.Clock()) for token in timed],
        xla=any("_XlaMustCompile" in d.attr and d.attr["_XlaMustCompile"].b for d in definitions),
        varying_inputs=tuple(i for i, t in enumerate(passed) if not t.shape.is_fully_defined()),
    )


def _writes_trainable_variable(graph: Any) -> bool:
    # Keras 2 leaves its counters of steps trainable.
    trainable = {id(each.handle) for each in graph.trainable_variables if not each.dtype.is_integer}
    return any(
        op.type.startswith(_WRITES)
        for outer, inner in graph.captures
        if id(outer) in trainable
        for op in inner.consumers()
    )
