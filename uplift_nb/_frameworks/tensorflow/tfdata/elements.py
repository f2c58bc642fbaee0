"""Looks at real elements: takes some, keeps them in memory, weighs and compares them."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter, process_time, time
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from uplift_nb._frameworks.tensorflow.tfdata.iterators import closed_afterwards
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node

MOST_SAMPLE_BYTES = 64e6
# Each tensor has a header, which counts where elements are small.
TENSOR_BYTES = 100

_as_it_is = tf.autograph.experimental.do_not_convert


@dataclass(frozen=True)
class ElementSample:
    elements: Sequence[Any]
    spec: Any
    is_all: bool  # the dataset has no more
    each_s: float  # without the first, which also starts the pipeline
    cpu_each_s: float
    start_s: float  # until the first

    @property
    def is_timed(self) -> bool:
        return len(self.elements) > 1

    @property
    def mean_bytes(self) -> float:
        return float(np.mean([size_of(element) for element in self.elements]))

    def in_memory(self) -> Node:
        return source(in_memory(self.elements, self.spec))


class Held(NamedTuple):
    dataset: Any
    count: int  # type: ignore[assignment]
    size_bytes: float
    is_all: bool


def source(dataset: Any) -> Node:
    return Node("source", (), {}, dataset)


def sample(dataset: Any, most: int, seconds: float, fewest: int = 2) -> ElementSample:
    elements: list[Any] = []
    is_all, held = True, 0.0
    opened = perf_counter()
    with closed_afterwards():
        iterator = iter(dataset)
        began = perf_counter()
        first = last = (began, process_time())
        for element in iterator:
            last = (perf_counter(), process_time())
            first = first if elements else last
            elements.append(element)
            held += size_of(element)
            is_much = last[0] - began > seconds or held > MOST_SAMPLE_BYTES
            if len(elements) >= most or (is_much and len(elements) >= fewest):
                is_all = False
                break
    later = max(len(elements) - 1, 1)
    wall_s, cpu_s = (last[0] - first[0]) / later, (last[1] - first[1]) / later
    return ElementSample(elements, dataset.element_spec, is_all, wall_s, cpu_s, first[0] - opened)


def in_memory(elements: Sequence[Any], spec: Any) -> Any:
    """A dataset of these, of any structure, that runs no Python.

    Not from a generator: with the first one, TensorFlow changes how the whole process allocates.
    """
    if not elements:  # which a list may not be
        never = _as_it_is(lambda _: tf.experimental.Optional.empty(spec).get_value())
        return tf.data.Dataset.range(0).map(never)
    with tf.device("CPU:0"):
        handle = tf.raw_ops.ListDataset(
            tensors=[part for each in elements for part in structure.to_tensor_list(spec, each)],
            output_types=structure.get_flat_tensor_types(spec),
            output_shapes=structure.get_flat_tensor_shapes(spec),
        )
    return tf.data.experimental.from_variant(handle, spec)


def hold(dataset: Any, most_bytes: float, seconds: float) -> Held:
    """Its first elements in memory. Each is weighed, and only the last one may pass the limit."""
    end = time() + seconds + 0.1  # starting takes a moment

    def weigh(before: Any, element: Any) -> Any:
        return before + _bytes_in(element), (before, element)

    def has_room(before: Any, _: Any) -> Any:
        return (before == 0) | ((before <= int(most_bytes)) & (tf.timestamp() < end))

    def add(totals: Any, element: Any) -> Any:
        return totals[0] + 1, totals[1] + _bytes_in(element)

    first = dataset.scan(np.int64(0), _as_it_is(weigh)).take_while(_as_it_is(has_room))
    kept = first.map(_as_it_is(lambda _, element: element)).cache()
    number, size = map(int, serial(kept).reduce((np.int64(0), np.int64(0)), _as_it_is(add)))
    return Held(kept, number, size, size <= most_bytes and time() < end)


def _bytes_in(element: Any) -> Any:
    """As an op of a graph."""
    total = tf.constant(0, tf.int64)
    for part in filter(tf.is_tensor, tf.nest.flatten(element, expand_composites=True)):
        if part.dtype == tf.string:
            total += tf.reduce_sum(tf.cast(tf.strings.length(part), tf.int64))
        total += TENSOR_BYTES + tf.size(part, tf.int64) * part.dtype.size
    return total


def count(dataset: Any) -> int:
    return int(serial(dataset).reduce(np.int64(0), _as_it_is(lambda number, _: number + 1)))


def count_within(dataset: Any, seconds: float) -> int | None:
    """None if it does not end in time."""
    end = time() + seconds
    number = count(dataset.take_while(_as_it_is(lambda *_: tf.timestamp() < end)))
    return number if time() < end else None


def serial(dataset: Any) -> Any:
    """With nothing that TensorFlow would add: that starts and closes at once."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


def arrays_of(element: Any) -> list[Any]:
    parts = tf.nest.flatten(element, expand_composites=True)
    return [
        np.asarray(part.numpy(), object if part.dtype == tf.string else None)
        for part in parts
        if isinstance(part, tf.Tensor) and part.dtype not in (tf.variant, tf.resource)
    ]


def size_of(element: Any) -> float:
    return float(
        sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in arrays_of(element))
    )


def are_same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """As far as both go. Floats may differ in their last digits, as vector instructions round."""
    pairs = [(arrays_of(a), arrays_of(b)) for a, b in zip(ours, theirs, strict=False)]
    return bool(pairs) and all(len(a) == len(b) and all(map(_is_same, a, b)) for a, b in pairs)


def are_identical(ours: Any, theirs: Any) -> bool:
    """Two tensors, to the last digit."""
    [a], [b] = arrays_of(ours), arrays_of(theirs)
    return bool(a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f"))


def _is_same(ours: Any, theirs: Any) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if ours.dtype.kind != "f":
        return bool(np.array_equal(ours, theirs))
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return bool(np.allclose(ours, theirs, rtol=1e-6, atol=1e-7 * scale, equal_nan=True))


def examples_in(batch: Any) -> int | None:
    """The leading size of its first part that has one."""
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.SparseTensor):
            return int(part.dense_shape[0])
        if isinstance(part, tf.RaggedTensor):
            return int(part.nrows())
        if len(getattr(part, "shape", ())):
            return int(part.shape[0])
    return None
