"""What we keep about each tf.data iterator, which itself is held weakly."""

import functools
import weakref
from collections.abc import Mapping
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import model_pb2
from tensorflow.python.distribute import input_lib, values
from tensorflow.python.framework import ops

from uplift_nb._core.source import user_stack
from uplift_nb._frameworks.tensorflow.async_device import own_executor
from uplift_nb._frameworks.tensorflow.tfdata.describe import (
    bare_class_name,
    full_batch_size,
    options_of,
)
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.loader import feed_serials
from uplift_nb._recorder.resting import Rest


def _batched_leaf(spec: Any) -> tuple[tuple[Any, ...], Any] | None:
    """The keys that lead to the first component with a batch dimension, and its spec."""
    if isinstance(spec, Mapping | tuple | list):
        for key, part in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if found := _batched_leaf(part):
                return (key, *found[0]), found[1]
        return None
    shape = getattr(spec, "shape", None)
    return ((), spec) if shape is not None and shape.rank != 0 else None


def examples_path(spec: Any) -> tuple[tuple[Any, ...], Any] | None:
    """A scalar label means that the elements are single examples."""
    specs = [s for s in tf.nest.flatten(spec) if hasattr(s, "shape")]
    return _batched_leaf(spec) if specs and specs[-1].shape.rank != 0 else None


def _length(part: Any) -> float:
    shape = part._shape_tuple() if isinstance(part, tf.Tensor) else part.shape
    return nan if not shape or shape[0] is None else shape[0]


class Feed:
    is_distributed = False
    make_probe = None

    def __init__(self, iterator: Any, faults: Faults) -> None:
        self.faults = faults
        self.serial = next(feed_serials)
        self.site = user_stack()
        self.iterator = weakref.ref(iterator)
        dataset = getattr(iterator, "_dataset", None)
        self.has_timings = dataset is not None and options_of(dataset).autotune.enabled is not False
        self.first_count: int | None = None

        element = self._timed(iterator).element_spec
        specs = [s for s in tf.nest.flatten(element) if hasattr(s, "shape")]
        self.shapes_vary = any(not spec.shape.is_fully_defined() for spec in specs)
        # A change of its shapes then shows in the number of its examples.
        self.has_fixed_examples = all(
            type(spec) is tf.TensorSpec and spec.shape[1:].is_fully_defined()
            for spec in specs
            if not spec.shape.is_fully_defined()
        )
        self._latest_examples = nan
        leaf = examples_path(element)
        self._path = leaf and leaf[0]
        self._fixed_size = leaf[1].shape[0] if leaf and leaf[1].shape.rank else None
        size = self._fixed_size or faults.guard("stage timing", full_batch_size, dataset)
        self.batch_size = float(size or nan)

    def count_examples(self, batch: Any, rest: Rest) -> float:
        """A batch of a new size may make the step compile, which every hook has to see."""
        if self._fixed_size or self._path is None:
            examples = self._fixed_size or nan
        else:
            for key in self._path:
                batch = batch[key]
            shape = batch._shape_tuple() if type(batch) is ops.EagerTensor else None
            examples = (shape[0] if shape else _length(batch)) or nan
        if examples != self._latest_examples and self.shapes_vary:
            self._latest_examples = examples
            rest.end()
        return examples

    @staticmethod
    def _timed(iterator: Any) -> Any:
        """The iterator that tf.data keeps an account of."""
        return iterator

    def model(self) -> Any:
        """tf.data's own account of the iterator, or None if it has none at present."""
        iterator = self.iterator()
        if iterator is None or not self.has_timings:
            return None
        resource = self._timed(iterator)._iterator_resource
        try:
            with own_executor(), tf.device(resource.device):
                raw = tf.raw_ops.IteratorGetModelProto(iterator=resource).numpy()
        except tf.errors.OpError:
            # Each failure also writes a line to TensorFlow's log, so there is no second try.
            self.has_timings = False
            return None
        model = model_pb2.ModelProto.FromString(raw)
        return model if model.output in model.nodes else None

    def output(self) -> tuple[int, int] | None:
        """The batches and bytes that it has ever given."""
        model = self.model()
        root = model and model.nodes[model.output]
        return (root.num_elements, root.bytes_produced) if root else None

    @functools.cached_property
    def batches_per_call(self) -> int:
        """Read it first after the first call that fetched from it inside a graph."""
        return self.taken() or 1

    def taken(self) -> int | None:
        output = self.output()
        return output and output[0] - (self.first_count or 0)


class DistributedFeed(Feed):
    """Under a strategy. Its examples are those of this process's replicas.

    tf.data gives no account of the user's pipeline then, only of the buffer before each device.
    """

    is_distributed = True

    def __init__(self, iterator: Any, faults: Faults) -> None:
        if not hasattr(iterator, "_dataset"):
            iterator._dataset = _undistributed(iterator._iterators[0]._dataset)
        super().__init__(iterator, faults)
        strategy = iterator._strategy
        replicas = len(strategy.extended.worker_devices)
        is_split = iterator._dataset is not getattr(iterator._iterators[0], "_dataset", None)
        if is_split and not self._fixed_size:
            self.batch_size /= strategy.num_replicas_in_sync
        self.batch_size *= replicas
        resource = self._timed(iterator)._iterator_resource
        self.has_timings = isinstance(resource, ops.EagerTensor) and "CPU" in resource.device

    @staticmethod
    def _timed(iterator: Any) -> Any:
        """The last replica's, whose batch is the last to be ready."""
        local = iterator._iterators[-1]._iterator
        return getattr(local, "_device_iterators", [local])[-1]

    def count_examples(self, batch: Any, rest: Rest) -> float:
        """The hooks on a distributed step never rest."""
        if self._path is None:
            return nan
        for key in self._path:
            batch = batch[key]
        return sum(map(_length, batch.values if isinstance(batch, values.PerReplica) else [batch]))

    def model(self) -> Any:
        """Only its count and its gaps, since its nodes are none of the user's stages."""
        model = super().model()
        if model is not None:
            del model.nodes[model.output].inputs[:]
        return model


def _undistributed(dataset: Any) -> Any:
    """For an iterator that was made before the hooks: the dataset less a strategy's stages."""
    inner = dataset._input_dataset if bare_class_name(dataset) == "AutoShard" else dataset
    if bare_class_name(inner) == "Prefetch" and "Rebatch" in bare_class_name(inner._input_dataset):
        inner = inner._input_dataset._input_dataset
    return None if bare_class_name(inner) == "Remote" else inner


class Feeds:
    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.by_id: dict[int, Feed] = {}

    def of(self, iterator: Any, *, counted: bool = False) -> Feed:
        """`counted` notes how far the iterator has got, for fetches that we will not see."""
        key = id(iterator)
        feed = self.by_id.get(key)
        if feed is None:
            is_distributed = isinstance(iterator, input_lib.DistributedIterator)
            kind = DistributedFeed if is_distributed else Feed
            feed = self.by_id[key] = kind(iterator, self.faults)
            weakref.finalize(iterator, self.by_id.pop, key, None)
        if counted and feed.first_count is None:
            feed.first_count = self.faults.guard("stage timing", feed.taken) or 0
        return feed
