"""Reads a dataset's chain of Python objects as the stages that the user wrote."""

import re
import sys
import weakref
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import debug_mode

from uplift_nb._core.edits import CallSite
from uplift_nb._core.measurements import Stage
from uplift_nb._core.source import Source, frames_from, is_user_file, source_of
from uplift_nb._experiments.facts import is_experiment_module
from uplift_nb._frameworks.tensorflow.tfdata.stage_functions import StageFunction, read_function

# Class name, without "_", "Dataset" and version: (method, kind, pattern for tf.data's node names).
_CLASSES = {
    "Map": ("map", "map", "(Parallel)?Map(V2)?$"),
    "Batch": ("batch", "batch", "(Parallel)?Batch"),
    "PaddedBatch": ("padded_batch", "batch", "PaddedBatch"),
    "DenseToRagged": ("ragged_batch", "map", "(Parallel)?Map(V2)?$"),
    "Filter": ("filter", "filter", "(Parallel)?Filter"),
    "Shuffle": ("shuffle", "shuffle", "Shuffle(V.)?$"),
    "Repeat": ("repeat", "repeat", "(Forever|Finite|Empty)Repeat"),
    "Prefetch": ("prefetch", "prefetch", "Prefetch"),
    "Cache": ("cache", "cache", "(Memory|File)Cache"),
    "Take": ("take", "take", "(Finite|Empty)Take"),
    "Skip": ("skip", "skip", "(Finite|Empty)Skip"),
    "Shard": ("shard", "shard", "Shard"),
    "FlatMap": ("flat_map", "interleave", "FlatMap"),
    "Interleave": ("interleave", "interleave", ".*Interleave"),
    "GroupByWindow": ("group_by_window", "window", "GroupByWindow"),
    "DirectedInterleave": ("sample_from_datasets", "branch", "DirectedInterleave"),
    "Zip": ("zip", "zip", "Zip"),
    "Concatenate": ("concatenate", "branch", "Concatenate"),
    "TensorSlice": ("from_tensor_slices", "source", "TensorSlice"),
    "Tensor": ("from_tensors", "source", "FromTensor"),
    "Range": ("range", "source", "Range"),
    "TFRecord": ("TFRecordDataset", "reader", "FlatMap|.*Interleave"),
    "TextLine": ("TextLineDataset", "reader", "FlatMap|.*Interleave"),
    "FixedLengthRecord": ("FixedLengthRecordDataset", "reader", "FlatMap|.*Interleave"),
    "Csv": ("CsvDataset", "reader", ""),
    "Load": ("load", "reader", ""),
}
_WITHOUT_NODE = {"Options", "Restructured"}
_NO_OP_COUNTS = {"take": -1, "skip": 0, "repeat": 1}
_FUNCTIONS = ("_map_func", "_predicate", "_key_func", "_scan_func")


@dataclass(frozen=True)
class _Origin:
    """The library function that the user called to make a dataset, and from where."""

    entry: str
    written_at: Source
    call: tuple[int, int]
    site: CallSite = field(compare=False)
    ids: dict[str, int] = field(compare=False)  # of what the global names there stood for


@dataclass(eq=False)
class DatasetOp:
    """One dataset object. Several may make up one stage, as in `list_files`."""

    kind: str
    pattern: str
    stage: int = -1
    inputs: list["DatasetOp"] = field(default_factory=list)
    may_vanish: bool = False  # it does nothing, so TensorFlow may drop it
    size: float = nan


@dataclass
class Pipeline:
    """Holds nothing of the dataset, so it keeps no data alive."""

    root: DatasetOp
    stages: list[Stage]  # sources first
    tokens: dict[str, int]  # the stage of each Python function
    inner_maps: dict[int, Source]  # by stage
    datasets: list["weakref.ref[Any]"]  # for each stage, the last of the objects that make it up


_origins: "weakref.WeakKeyDictionary[Any, _Origin]" = weakref.WeakKeyDictionary()
_options: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_pipelines: "weakref.WeakKeyDictionary[Any, Pipeline]" = weakref.WeakKeyDictionary()


def note_origin(dataset: Any) -> None:
    """Call while a dataset is being made."""
    entry = None
    for frame in frames_from(sys._getframe()):
        code = frame.f_code
        if is_user_file(code.co_filename):
            if entry and tf.executing_eagerly():
                written_at = source_of(code, frame.f_lineno)
                scope = frame.f_globals
                ids = {name: id(scope[name]) for name in code.co_names if name in scope}
                call, site = (id(frame), frame.f_lasti), CallSite.of(frame)
                _origins[dataset] = _Origin(entry, written_at, call, site, ids)
            return
        module = frame.f_globals.get("__name__", "")
        if is_experiment_module(module) or (module != __name__ and module.startswith(__package__)):
            return  # a copy that the kit makes, or a tuned pipeline, has no line of the user's
        if code.co_name not in ("wrapper", "error_handler", "new_func", "guard", "note_origin"):
            entry = code.co_name.removesuffix("_v2")


def origin_of(dataset: Any) -> _Origin | None:
    return _origins.get(dataset)


def describe(dataset: Any) -> Pipeline:
    if dataset not in _pipelines:
        reader = _Reader()
        root = reader.read(dataset, None)
        _pipelines[dataset] = reader.in_pipeline_order(root)
    return _pipelines[dataset]


def options_of(dataset: Any) -> Any:
    """Reading them runs an op, which a loop of brief `fit` calls would feel."""
    if dataset not in _options:
        _options[dataset] = dataset.options()
    return _options[dataset]


def full_batch_size(dataset: Any) -> int | None:
    """The size of the last `batch`, if only stages that keep it come after."""
    while dataset is not None:
        name = bare_class_name(dataset)
        if name in ("Batch", "PaddedBatch"):
            return int(dataset._batch_size)
        if name in ("Unbatch", "Rebatch", "FlatMap", "Interleave", "GroupByWindow", "Window"):
            break
        dataset = next(reversed(dataset._inputs()), None)
    return None


def works_ahead(dataset: Any, stages: list[Stage], *, autotunes: bool) -> bool:
    """Beside the user's own buffers, TensorFlow adds a prefetch, and fuses a map with its batch."""
    options = options_of(dataset).experimental_optimization

    def is_on(setting: bool | None) -> bool:
        return options.apply_default_optimizations is not False if setting is None else setting

    fusable = any(
        stage.kind == "map" and stage.consumer and stages[stage.consumer].method == "batch"
        for stage in stages
    )
    return (
        any(stage.parallel or (stage.kind == "prefetch" and stage.size != 0) for stage in stages)
        or (autotunes and is_on(options.inject_prefetch))
        or (fusable and is_on(options.map_and_batch_fusion))
    )


def bare_class_name(dataset: Any) -> str:
    return re.sub(r"^_?(Parallel)?|Dataset(V\d)?$", "", type(dataset).__name__)


def _number(dataset: Any, *names: str) -> float | None:
    for name in names:
        value = getattr(dataset, name, None)
        if value is not None:
            return float(value)
    return None


class _Reader:
    def __init__(self) -> None:
        self._stages: list[Stage] = []
        self._origins: list[_Origin | None] = []
        self._functions: list[tuple[StageFunction, int]] = []
        self._ops: list[DatasetOp] = []
        self._datasets: list[weakref.ref[Any]] = []

    def read(self, dataset: Any, consumer: int | None, hidden: bool = False) -> DatasetOp:
        """A `hidden` dataset, with all its inputs, is only an ingredient of the consumer."""
        while bare_class_name(dataset) in _WITHOUT_NODE:
            dataset = dataset._inputs()[0]
        name, inputs = bare_class_name(dataset), list(dataset._inputs())
        snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        method, kind, pattern = _CLASSES.get(name, (snake, "other", ""))
        wrapper = next(filter(None, (getattr(dataset, key, None) for key in _FUNCTIONS)), None)
        function = read_function(wrapper)

        ingredients = 0  # how many of the first inputs TensorFlow added by itself
        if function.maker.endswith("from_generator"):
            method, kind, ingredients = "from_generator", "generator", 1
        elif name == "GroupByWindow" and read_function(dataset._reduce_func).maker.endswith(
            "bucket_by_sequence_length"
        ):
            method = "bucket_by_sequence_length"
        elif name == "Zip" and bare_class_name(inputs[0]) == "Variant":
            method, kind, ingredients = "enumerate", "enumerate", 1
        elif name == "DirectedInterleave" or (
            kind == "reader" and inputs and bare_class_name(inputs[0]) == "TensorSlice"
        ):
            ingredients = 1
        elif name == "Batch" and bare_class_name(inputs[0]) == "DenseToRagged":
            method = "ragged_batch"

        origin = _origins.get(dataset)
        same_call = consumer is not None and origin and origin == self._origins[consumer]
        if consumer is not None and (
            hidden
            or name == "DenseToRagged"
            or function.maker.endswith("normalize_to_dense")
            or (same_call and origin and origin.entry != method)
        ):
            index = consumer
            self._stages[index] = _merged(self._stages[index], function, kind, origin)
        else:
            index = len(self._stages)
            self._stages.append(_stage(dataset, method, kind, function, origin, consumer))
            self._origins.append(origin)
            self._datasets.append(weakref.ref(dataset))
        self._functions.append((function, index))

        op = DatasetOp(kind, pattern, index, may_vanish=_does_nothing(dataset, kind, function))
        op.size = self._stages[index].size
        self._ops.append(op)
        for position, source in enumerate(inputs):
            op.inputs.append(self.read(source, index, hidden or position < ingredients))
        return op

    def in_pipeline_order(self, root: DatasetOp) -> Pipeline:
        order: list[int] = []

        def visit(index: int) -> None:
            for source, stage in enumerate(self._stages):
                if stage.consumer == index:
                    visit(source)
            order.append(index)

        visit(0)
        place = {old: new for new, old in enumerate(order)}
        for op in self._ops:
            op.stage = place[op.stage]
        stages = [self._stages[old] for old in order]
        return Pipeline(
            root,
            [s if s.consumer is None else replace(s, consumer=place[s.consumer]) for s in stages],
            {token: place[index] for f, index in self._functions for token in f.tokens},
            {place[index]: f.inner_map for f, index in self._functions if f.inner_map},
            [self._datasets[old] for old in order],
        )


def _stage(
    dataset: Any,
    method: str,
    kind: str,
    function: StageFunction,
    origin: _Origin | None,
    consumer: int | None,
) -> Stage:
    size = _number(dataset, "_batch_size") if kind == "batch" else None
    if kind in ("shuffle", "prefetch"):
        size = _number(dataset, "_buffer_size")
    argument = function.name or ""
    if size is not None:
        argument = f"{size:.0f}" if size >= 0 else "AUTOTUNE" if kind == "prefetch" else "all"
    if kind == "repeat":
        size = float(dataset._input_dataset.cardinality())
    calls = _number(dataset, "_num_parallel_calls", "_num_parallel_reads")
    specs = tf.nest.flatten(dataset.element_spec)
    stage = Stage(
        method=method,
        label=f"{method}({argument})",
        kind=kind,
        source=function.source,
        written_at=origin.written_at if origin else Source(),
        consumer=consumer,
        framework="TensorFlow",
        size=nan if size is None or size < 0 else size,
        parallel=calls not in (None, 1) or type(dataset).__name__ == "ParallelInterleaveDataset",
        python=bool(function.tokens),
        is_debugged=bool(function.tokens) and debug_mode.DEBUG_MODE,
        reads_files=function.reads_files or kind == "reader",
        encoded=any(getattr(spec, "dtype", None) == tf.string for spec in specs),
        element_bytes=sum(map(static_bytes, specs)),
    )
    if function.maker.endswith("make_class_weight_map_fn") or (origin and origin.entry == "fit"):
        return replace(stage, method=None, label=f"{method}, added by Keras")
    return stage


def static_bytes(spec: Any) -> float:
    if not isinstance(spec, tf.TensorSpec) or not (spec.dtype.is_numeric or spec.dtype.is_bool):
        return nan
    count = spec.shape.num_elements()
    return nan if count is None else float(count * spec.dtype.size)


def _merged(stage: Stage, part: StageFunction, kind: str, origin: _Origin | None) -> Stage:
    """A helper such as `list_files` or `image_dataset_from_directory` shows as one stage."""
    if (
        origin
        and origin.written_at == stage.written_at
        and stage.method
        and origin.entry not in (stage.method, "__init__", "apply")
    ):
        stage = replace(stage, method=origin.entry, label=f"{origin.entry}()", kind="helper")
    return replace(
        stage,
        source=stage.source if stage.source.function else part.source,
        python=stage.python or bool(part.tokens),
        reads_files=stage.reads_files or part.reads_files or kind == "reader",
    )


def _does_nothing(dataset: Any, kind: str, function: StageFunction) -> bool:
    if kind in _NO_OP_COUNTS:
        return _number(dataset, "_count") == _NO_OP_COUNTS[kind]
    if kind == "prefetch":
        return _number(dataset, "_buffer_size") == 0
    if kind == "shard":
        return _number(dataset, "_num_shards") == 1
    return kind == "map" and function.is_identity
