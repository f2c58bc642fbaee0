"""What a stage's function does beside turning its input into its output."""

import weakref
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

from tensorflow.python.framework import op_def_registry

from uplift_nb._tf.graph_facts import nodes_in
from uplift_nb._tf.python_calls import token_of
from uplift_nb._tf.stage_functions import READING_OPS

_RANDOM = ("Random", "Multinomial", "TruncatedNormal", "SampleDistorted", "Shuffle", "Sampler")
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "Rng", "Stateful")
_READS = ("ReadVariableOp", "ResourceGather")
# Their effect would outlast an experiment.
_LASTING = (
    *("LookupTableInsert", "LookupTableRemove", "QueueEnqueue", "QueueDequeue", "WriteFile"),
    *("SaveV2", "SaveDataset", "SnapshotDataset"),
)
# TensorFlow marks these as stateful, but they give the same result every time.
_PURE = (
    *READING_OPS,
    *("Assert", "Print", "LookupTableFind", "LookupTableSize", "StatefulPartitionedCall", "If"),
    *("While", "Case", "VariableShape", "Dummy", "MatchingFiles", "DisableCopyOnRead"),
    "CheckNumerics",
)


@dataclass(frozen=True)
class Effects:
    python: bool = False
    reads_files: bool = False
    random: bool = False  # through `tf.random`'s own ops
    seeded: bool = False
    reads_variables: bool = False
    writes_variables: bool = False  # as Keras's random layers do
    other_state: bool = False
    caches: bool = False
    lasting: bool = False

    @property
    def is_repeatable(self) -> bool:
        """As far as its graph shows. What its Python code does has to be tried."""
        return not (
            self.random or self.reads_variables or self.writes_variables or self.other_state
        )


_known: "weakref.WeakKeyDictionary[Any, Effects]" = weakref.WeakKeyDictionary()


def effects_of(wrappers: Iterable[Any]) -> Effects:
    found = [astuple(graph_effects(wrapper.function.graph)) for wrapper in wrappers]
    return Effects(*map(any, zip(*found, strict=True)))


def graph_effects(graph: Any) -> Effects:
    if graph not in _known:
        flags = {flag for kind, _, node in nodes_in(graph) for flag in _flags(kind, node)}
        _known[graph] = Effects(**dict.fromkeys(flags, True))
    return _known[graph]


def _flags(kind: str, node: Any) -> list[str]:
    if token_of(kind, node):
        return ["python"]
    if kind.startswith(_PURE):
        return ["reads_files"] if kind.startswith(READING_OPS) else []
    if kind.startswith(_LASTING):
        return ["lasting", "other_state"]
    if kind.startswith("CacheDataset"):
        return ["caches"]
    if any(word in kind for word in _RANDOM) and not kind.startswith(("Stateless", "Stateful")):
        attributes = getattr(node, "node_def", node).attr
        # A dataset takes its seeds as inputs, which may be anything.
        seeded = "seed" not in attributes or attributes["seed"].i or attributes["seed2"].i
        return ["random", "seeded"] if seeded else ["random"]
    if kind.startswith(_READS):
        return ["reads_variables"]
    if kind.startswith(_WRITES):
        return ["writes_variables"]
    definition = op_def_registry.get(kind)
    is_stateful = definition is not None and definition.is_stateful
    return ["other_state"] if is_stateful and "Dataset" not in kind else []
