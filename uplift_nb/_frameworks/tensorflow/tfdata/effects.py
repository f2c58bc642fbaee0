"""What a stage's graph does beside turning its input into its output."""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import lookup_ops, script_ops

from uplift_nb._core.heap import Heap
from uplift_nb._experiments.purity.outside import unwrap
from uplift_nb._frameworks.tensorflow.graph_facts import nodes_in
from uplift_nb._frameworks.tensorflow.python_calls import token_of
from uplift_nb._frameworks.tensorflow.tfdata.stage_functions import READING_OPS

_RANDOM = (
    *("Random", "Multinomial", "TruncatedNormal", "SampleDistorted", "Shuffle", "Sampler"),
    *("Sampling", "Fractional"),
)
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "Rng", "Stateful")
_READS = ("ReadVariableOp", "ResourceGather")
# By how an op's type begins: an effect that would outlast an experiment.
_LASTING = {
    ("LookupTableInsert", "LookupTableRemove"): "changes a lookup table",
    ("QueueEnqueue", "QueueDequeue", "QueueClose"): "uses a queue",
    ("WriteFile", "SaveV2", "SaveSlices", "SaveDataset", "SnapshotDataset"): "writes a file",
    ("Write", "CreateSummary"): "writes `tf.summary` events",
}
# TensorFlow marks these as stateful, but they give the same result every time.
_PURE = (
    *READING_OPS,
    *("Assert", "Print", "LookupTableFind", "LookupTableSize", "StatefulPartitionedCall", "If"),
    *("While", "Case", "VariableShape", "Dummy", "MatchingFiles", "DisableCopyOnRead"),
    *("CheckNumerics", "TensorDataset", "TensorSliceDataset", "SparseTensorSliceDataset"),
    *("RangeDataset", "GeneratorDataset", "ReduceDataset", "DatasetToSingleElement"),
)


@dataclass(frozen=True)
class Effects:
    python: bool = False
    shares_memory: bool = False  # with its Python code, which gets arrays and not tensors
    reads_files: bool = False
    random: bool = False  # through `tf.random`'s own ops
    seeded: bool = False
    reads_state: bool = False  # a variable, or a table that can be changed
    writes_variables: bool = False  # as Keras's random layers do
    other_state: bool = False  # a stateful op that is not known, or a dataset from outside
    repeats: bool = False
    caches: bool = False
    lasting: bool = False


_known: "weakref.WeakKeyDictionary[Any, Effects]" = weakref.WeakKeyDictionary()


def effects_of(wrappers: Iterable[Any]) -> Effects:
    found = [astuple(graph_effects(wrapper.function.graph)) for wrapper in wrappers]
    return Effects(*map(any, zip(*found, strict=True)))


def graph_effects(graph: Any) -> Effects:
    if graph not in _known:
        flags = {flag for kind, _, node in nodes_in(graph) for flag in _flags(kind, node)}
        _known[graph] = Effects(**dict.fromkeys({*flags, *_capture_flags(graph)}, True))
    return _known[graph]


@functools.cache
def lasting_effect(op_type: str | bytes) -> str | None:
    kind = op_type.decode() if isinstance(op_type, bytes) else op_type
    return next((what for starts, what in _LASTING.items() if kind.startswith(starts)), None)


def python_functions(wrapper: Any) -> list[Any]:
    """Those that its graph calls. For `from_generator`, that is the user's generator."""
    tokens = (token_of(kind, node) for kind, _, node in nodes_in(wrapper.function.graph))
    found = [unwrap(script_ops._py_funcs.get(token)) for token in tokens if token]
    return list({id(function): function for function in map(_or_generator, found)}.values())


def _or_generator(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) if code else {}
    state: Any = getattr(function, "__self__", None)
    state = cells["generator_state"].cell_contents if "generator_state" in cells else state
    return state._generator if type(state).__name__ == "_GeneratorState" else function


def _flags(kind: str, node: Any) -> list[str]:
    if token_of(kind, node):
        return ["python"] if kind == "EagerPyFunc" else ["python", "shares_memory"]
    if kind.startswith(_PURE):
        return ["reads_files"] if kind.startswith(READING_OPS) else []
    if lasting_effect(kind):
        return ["lasting", "other_state"]
    if kind.startswith(("CacheDataset", "RepeatDataset")):
        return ["caches" if kind.startswith("Cache") else "repeats"]
    if any(word in kind for word in _RANDOM) and not kind.startswith(("Stateless", "Stateful")):
        attributes = getattr(node, "node_def", node).attr
        # A dataset takes its seeds as inputs, which may be anything.
        seeded = "seed" not in attributes or attributes["seed"].i or attributes["seed2"].i
        return ["random", "seeded"] if seeded else ["random"]
    if kind.startswith(_READS):
        return ["reads_state"]
    if kind.startswith(_WRITES):
        return ["writes_variables"]
    definition = op_def_registry.get(kind)  # None for a call of an inner function
    return ["other_state"] if definition is not None and definition.is_stateful else []


def _capture_flags(graph: Any) -> list[str]:
    captured = graph.external_captures
    flags = ["other_state" for tensor in captured if tensor.dtype == tf.variant]
    handles = {id(tensor) for tensor in captured if tensor.dtype == tf.resource}
    handles -= {id(getattr(variable, "_handle", None)) for variable in graph.variables}
    if handles:  # a handle does not tell whether its table can be changed, but its owner does
        with Heap() as heap:
            fixed = heap.instances_of(lookup_ops.InitializableLookupTableBase)
        handles -= {id(table.resource_handle) for table in fixed}
    return flags + ["reads_state"] * bool(handles or graph.deferred_external_captures)
