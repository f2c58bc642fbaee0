"""Counts the arithmetic in a step's graph, to tell a small step from a slow machine.

Only the forward pass is counted, since the shapes of gradients are mostly unknown until they run.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from uplift_nb._core.measurements import Work
from uplift_nb._frameworks.tensorflow import markers
from uplift_nb._frameworks.tensorflow.graph_facts import inner_graph, is_gradient, nodes_in

# The backward pass costs about twice the forward pass.
PASSES = 3

_MATMULS = {"MatMul": "transpose_a", "BatchMatMulV2": "adj_x", "BatchMatMulV3": "adj_x"}
_CONVOLUTIONS = {"Conv2D", "Conv3D", "Conv", "DepthwiseConv2dNative"}
_TRANSPOSED_CONVOLUTIONS = {"Conv2DBackpropInput", "Conv3DBackpropInputV2"}
_FREE = {"Const", "Identity", "IdentityN", "Placeholder", "ReadVariableOp", "Reshape", "NoOp"}
_FETCHES = {"IteratorGetNext", "OptionalGetValue"}
# Their cost does not follow from their shapes in any way that we model.
_OPAQUE = (
    "PyFunc",
    "CudnnRNN",
    "XlaCallModule",
    "FFT",
    "Svd",
    "Matrix",
    "Cholesky",
    "CTC",
    "Sparse",
)
_CHEAP_SPARSE = "SparseSoftmaxCrossEntropyWithLogits"


class _Opaque(Exception):
    """The graph's cost cannot be read from it."""


def estimate_work(concrete: Any) -> Callable[[float], Work | None] | None:
    """Gives the work as a function of the batch size, which may only be known later."""
    variables = concrete.graph.trainable_variables
    parameters = sum(variable.shape.num_elements() or 0 for variable in variables)
    counter = _Counter({tuple(variable.shape) for variable in variables})
    try:
        for tensor in concrete.graph.inputs:
            _check_batch(tensor)
        terms = counter.graph(concrete.graph)
    except _Opaque:
        return None

    def at(examples: float) -> Work | None:
        def total(kind: str) -> float:
            return PASSES * sum(n * examples**power for (k, power), n in terms.items() if k == kind)

        work = Work(total("matmul"), total("conv"), total("elements"), terms["ops", 0], parameters)
        return None if math.isnan(work.matmul_flops + work.conv_flops + work.elements) else work

    return at


def _check_batch(tensor: Any) -> None:
    """An unknown dimension is taken for the batch size, which is wrong if lengths vary too."""
    if tensor.dtype not in (tf.resource, tf.variant) and (
        tensor.shape.rank is None or None in tensor.shape.as_list()[1:]
    ):
        raise _Opaque


def _dims(tensor: Any) -> list[int | None]:
    if tensor.shape.rank is None:
        raise _Opaque
    return list(tensor.shape.as_list())


class _Counter:
    """Sums terms keyed by (kind, power of the batch size)."""

    def __init__(self, parameter_shapes: set[tuple[int, ...]]) -> None:
        self._parameter_shapes = parameter_shapes

    def graph(self, graph: Any) -> Counter[tuple[str, int]]:
        terms: Counter[tuple[str, int]] = Counter()
        for op in graph.get_operations():
            if op.type in _FREE or markers.SCOPE in op.name:
                continue
            terms["ops", 0] += 1
            if is_gradient(op.name):
                continue
            if op.type in _FETCHES:
                for output in op.outputs:
                    _check_batch(output)
            elif any(name in op.type for name in _OPAQUE) and op.type != _CHEAP_SPARSE:
                raise _Opaque
            elif op.type.endswith("PartitionedCall"):
                terms += self.graph(_callee(op, "f"))
            elif op.type in ("If", "StatelessIf"):
                then, otherwise = _callee(op, "then_branch"), _callee(op, "else_branch")
                terms += self.graph(then) | self.graph(otherwise)
            elif op.type in ("While", "StatelessWhile"):
                body = _callee(op, "body")
                trips = _trips(op, body)
                terms += Counter({key: trips * n for key, n in self.graph(body).items()})
            else:
                self._add(terms, op)
        return terms

    def _add(self, terms: Counter[tuple[str, int]], op: Any) -> None:
        kind, dims = "elements", []
        if op.type in _MATMULS:
            inner = _dims(op.inputs[0])[-2 if op.get_attr(_MATMULS[op.type]) else -1]
            kind, dims = "matmul", [2, inner, *_dims(op.outputs[0])]
        elif op.type == "Einsum":
            letters = op.get_attr("equation").decode().partition("->")[0].split(",")
            kind, dims = "matmul", [2, *_einsum_dims(letters, [_dims(t) for t in op.inputs])]
        elif op.type in _CONVOLUTIONS:
            kind, dims = "conv", [2, *_dims(op.outputs[0])[:-1], *_dims(op.inputs[1])]
        elif op.type in _TRANSPOSED_CONVOLUTIONS:
            kind, dims = "conv", [2, *_dims(op.inputs[2])[:-1], *_dims(op.inputs[1])]
        else:
            shapes = [t.shape.as_list() for t in (*op.inputs, *op.outputs) if t.shape.rank]
            shapes = [shape for shape in shapes if tuple(shape) not in self._parameter_shapes]
            if not shapes:
                return
            dims = max(shapes, key=lambda shape: math.prod(n or 32 for n in shape))
            dims = [*(n for n in dims if n is not None), *([None] if None in dims else [])]
        if dims.count(None) > 1:
            raise _Opaque
        terms[kind, dims.count(None)] += math.prod(n for n in dims if n is not None)


def _einsum_dims(operands: list[str], shapes: list[list[int | None]]) -> list[int | None]:
    sizes: dict[Any, int | None] = {}
    for letters, shape in zip(operands, shapes, strict=True):
        head, _, tail = letters.partition("...")
        names = [*head, *range(len(shape) - len(head) - len(tail)), *tail]
        sizes |= zip(names, shape, strict=True)
    return list(sizes.values())


def _callee(op: Any, attribute: str) -> Any:
    graph = inner_graph(op, attribute)
    if graph is None:
        raise _Opaque
    return graph


def _trips(op: Any, body: Any) -> int:
    if any(is_gradient(name) for _, name, _ in nodes_in(body)):
        return 1  # the loop over several steps; one of them is what we count
    limit = tf.get_static_value(op.inputs[1])
    if limit is None or limit < 0:
        raise _Opaque
    return int(limit)
