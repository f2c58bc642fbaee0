"""Looks at real elements: takes some, keeps them in memory, weighs and compares them."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter, process_time, time
from typing import Any

import numpy as np
import tensorflow as tf

from uplift_nb._tf.pipeline.iterators import closed_afterwards
from uplift_nb._tf.pipeline.tree import Node

MOST_SAMPLE_BYTES = 256e6


@dataclass(frozen=True)
class Sample:
    elements: Sequence[Any]
    spec: Any
    is_all: bool  # the dataset has no more
    each_s: float  # without the first, which also starts the pipeline
    cpu_each_s: float

    @property
    def mean_bytes(self) -> float:
        return float(np.mean([size_of(element) for element in self.elements]))

    def in_memory(self) -> Node:
        return source(in_memory(self.elements, self.spec))


def source(dataset: Any, **args: Any) -> Node:
    return Node("source", (), args, dataset)


def sample(dataset: Any, most: int, seconds: float, fewest: int = 2) -> Sample:
    elements: list[Any] = []
    is_all, held = True, 0.0
    with closed_afterwards():
        iterator = iter(dataset)
        began = perf_counter()
        first = last = (began, process_time())
        for element in iterator:
            last = (perf_counter(), process_time())
            first = first if elements else last
            elements.append(element)
            held = held or size_of(element)
            is_much = last[0] - began > seconds or held * len(elements) > MOST_SAMPLE_BYTES
            if len(elements) >= most or (is_much and len(elements) >= fewest):
                is_all = False
                break
    later = max(len(elements) - 1, 1)
    wall_s, cpu_s = (last[0] - first[0]) / later, (last[1] - first[1]) / later
    return Sample(elements, dataset.element_spec, is_all, wall_s, cpu_s)


def in_memory(elements: Sequence[Any], spec: Any) -> Any:
    """A dataset of these, of any structure, that runs no Python."""
    dataset = tf.data.Dataset.from_generator(lambda: iter(elements), output_signature=spec).cache()
    count(dataset)
    return dataset


def held(dataset: Any, most: int, seconds: float) -> tuple[Any, int, bool]:
    """Its first elements in memory, how many they are, and whether they are all."""
    end = time() + seconds + 0.1  # starting takes a moment

    def is_early(index: Any, _: Any) -> Any:
        return (index < 1) | (tf.timestamp() < end)

    convert_not = tf.autograph.experimental.do_not_convert
    first = dataset.take(most).enumerate().take_while(convert_not(is_early))
    kept = first.map(convert_not(lambda _, element: element)).cache()
    number = count(kept)
    return kept, number, number < most and time() < end


def count(dataset: Any) -> int:
    add_one = tf.autograph.experimental.do_not_convert(lambda number, _: number + 1)
    return int(serial(dataset).reduce(np.int64(0), add_one))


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
