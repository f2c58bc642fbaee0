"""Reads a dataset's Python objects back into the calls that made them."""

from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import graph_pb2

from uplift_nb._core.source import module_of
from uplift_nb._frameworks.tensorflow.tfdata.describe import bare_class_name
from uplift_nb._frameworks.tensorflow.tfdata.stage_functions import read_function
from uplift_nb._frameworks.tensorflow.tfdata.tree import AUTOTUNE, READERS, Node

# Class name, without "_", "Parallel", "Dataset" and version: the method, and those of its
# arguments that the object keeps as attributes.
_CALLS = {
    "Map": ("map", "map_func num_parallel_calls deterministic use_unbounded_threadpool"),
    "Batch": ("batch", "batch_size drop_remainder num_parallel_calls deterministic"),
    "PaddedBatch": ("padded_batch", "batch_size padded_shapes padding_values drop_remainder"),
    "Filter": ("filter", "predicate"),
    "FlatMap": ("flat_map", "map_func"),
    "Interleave": ("interleave", "map_func cycle_length block_length num_parallel_calls"),
    "ParallelInterleaveDataset": ("interleave", "map_func cycle_length block_length deterministic"),
    "Shuffle": ("shuffle", "buffer_size"),
    "Repeat": ("repeat", "count"),
    "Take": ("take", "count"),
    "Skip": ("skip", "count"),
    "Shard": ("shard", "num_shards index"),
    "Prefetch": ("prefetch", "buffer_size"),
    "Cache": ("cache", "filename"),
    "TakeWhile": ("take_while", "predicate"),
    "Scan": ("scan", "initial_state scan_func"),
    "GroupByWindow": ("group_by_window", "key_func reduce_func window_size_func"),
    "Window": ("window", "size shift stride drop_remainder"),
    "Rebatch": ("rebatch", "drop_remainder"),
    "Unique": ("unique", ""),
    "Unbatch": ("unbatch", ""),
    "IgnoreErrors": ("ignore_errors", ""),
    "AssertCardinality": ("assert_cardinality", "expected_cardinality"),
    "Options": ("with_options", ""),
    "Zip": ("zip", ""),
    "Concatenate": ("concatenate", ""),
    "DirectedInterleave": ("choose_from_datasets", ""),
    "Random": ("random", ""),
    "TFRecord": ("TFRecordDataset", "compression_type buffer_size"),
    "TextLine": ("TextLineDataset", "compression_type buffer_size"),
    "FixedLengthRecord": (
        "FixedLengthRecordDataset",
        "record_bytes header_bytes footer_bytes buffer_size compression_type",
    ),
}
_KEPT_AS_THEY_ARE = ("initial_state", "padded_shapes", "padding_values")
# Arguments that are left out at these values, as the user will have left them out.
_DEFAULTS = {
    "deterministic": "default",
    "drop_remainder": False,
    "use_unbounded_threadpool": False,
    "filename": "",
    "cycle_length": AUTOTUNE,
    "block_length": 1,
}
# To learn one setting, a pipeline is serialised, with its data if that is no larger than this.
_MOST_SERIALISED = 1_000_000


def class_name(dataset: Any) -> str:
    name = type(dataset).__name__
    if name == "ParallelInterleaveDataset":  # the experimental one, with other arguments
        return name
    return bare_class_name(dataset)


def read(dataset: Any) -> Node:
    name = class_name(dataset)
    if name == "DatasetV1Adapter":
        return read(dataset._dataset)
    is_tensorflows = module_of(type(dataset)).startswith("tensorflow.")
    if name not in _CALLS or not is_tensorflows:
        inputs = tuple(map(read, dataset._inputs()))
        return Node("opaque" if inputs else "source", inputs, {}, dataset)
    method, keys = _CALLS[name]
    args = {key: _value(key, getattr(dataset, f"_{key}", None)) for key in keys.split()}
    sources = list(dataset._inputs())

    if method == "flat_map" and read_function(dataset._map_func).maker.endswith("from_generator"):
        return Node("from_generator", (), args, dataset)
    if method in ("unbatch", "rebatch") and class_name(sources[0]) == "Restructured":
        sources = sources[0]._inputs()[0]._inputs()  # it makes these two for itself
    if method in READERS:
        sources, args["num_parallel_reads"] = [dataset._filenames], _parallel_reads(dataset._impl)
    elif method == "batch" and class_name(sources[0]) == "DenseToRagged":
        specs = tf.nest.flatten(dataset.element_spec)
        kinds = [s.row_splits_dtype for s in specs if isinstance(s, tf.RaggedTensorSpec)]
        args["row_splits_dtype"] = tf.int32 if tf.int32 in kinds else None
        method, sources = "ragged_batch", sources[0]._inputs()
    elif method == "zip" and class_name(sources[0]) == "Variant" and len(sources) == 2:
        method, args["start"] = "enumerate", int(next(iter(sources.pop(0)))) or None
    else:
        args |= _special(dataset, method, args)
    args = {key: value for key, value in args.items() if value is not None}
    return Node(method, tuple(map(read, sources)), args, dataset)


def _value(key: str, value: Any) -> Any:
    if key in _KEPT_AS_THEY_ARE:
        return value
    if isinstance(value, tf.Tensor):
        value = value.numpy()
        value = value.decode() if isinstance(value, bytes) else value.tolist()
    if key in _DEFAULTS and value == _DEFAULTS[key]:
        return None
    return value == "true" if key == "deterministic" and value else value


def _special(dataset: Any, method: str, args: dict[str, Any]) -> dict[str, Any]:
    if method in ("shuffle", "random"):
        is_seeded = int(dataset._seed) or int(dataset._seed2)
        seeds = {"seed": int(dataset._seed2) if is_seeded else None}
        if method == "random":
            return seeds | {"rerandomize_each_iteration": dataset._rerandomize}
        is_fixed = dataset._reshuffle_each_iteration not in (None, True)
        return seeds | {"reshuffle_each_iteration": False if is_fixed else None}
    if class_name(dataset) == "ParallelInterleaveDataset":  # as in `make_csv_dataset`
        return {"num_parallel_calls": args["cycle_length"]}
    if method == "interleave" and args["num_parallel_calls"]:
        return {"deterministic": _interleave_order(dataset)}
    if method == "padded_batch":
        values = tf.nest.flatten(args["padding_values"])
        shapes = [s.numpy().tolist() for s in tf.nest.flatten(args["padded_shapes"])]
        specs = tf.nest.flatten(dataset._input_dataset.element_spec)
        own = [[-1 if n is None else n for n in s.shape] for s in specs if s.shape.rank is not None]
        usual = {"padding_values": None} if not any(value.numpy() for value in values) else {}
        return usual | ({"padded_shapes": None} if shapes == own else {})
    if method == "repeat" and args["count"] < 0:
        return {"count": None}
    if method == "map" and getattr(dataset, "_force_synchronous", False):
        return {"synchronous": True}
    if method == "rebatch":
        return {"batch_size": _value("batch_size", dataset._batch_sizes)}
    if method == "choose_from_datasets":
        return {"stop_on_empty_dataset": dataset._stop_on_empty_dataset}
    return {"options": dataset.options()} if method == "with_options" else {}


def _parallel_reads(reader: Any) -> int | None:
    if class_name(reader) == "FlatMap":
        return None
    return AUTOTUNE if class_name(reader) == "Interleave" else int(reader._cycle_length)


def _interleave_order(dataset: Any) -> bool | None:
    """Only its op knows whether it may give elements out of order."""
    sources = [node.original for node in read(dataset._input_dataset).walk()]
    size = sum(t.shape.num_elements() for s in sources for t in getattr(s, "_tensors", ()))
    if size <= _MOST_SERIALISED:
        with suppress(tf.errors.OpError):
            policy = tf.data.experimental.ExternalStatePolicy.IGNORE
            raw = dataset._as_serialized_graph(external_state_policy=policy).numpy()
            nodes = graph_pb2.GraphDef.FromString(raw).node
            last = next(n for n in reversed(nodes) if n.op.startswith("ParallelInterleave"))
            return {b"true": True, b"false": False}.get(last.attr["deterministic"].s)
    return None
