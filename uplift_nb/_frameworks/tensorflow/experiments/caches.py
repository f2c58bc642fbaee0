"""Caches of our own, which stand in for the user's and for those that we try."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, nan
from typing import Any

import tensorflow as tf

from uplift_nb._core import units
from uplift_nb._core.measurements import Run
from uplift_nb._experiments.arms import Context
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.describe import static_bytes
from uplift_nb._frameworks.tensorflow.tfdata.elements import (
    TENSOR_BYTES,
    count_within,
    hold,
    sample,
    source,
)
from uplift_nb._frameworks.tensorflow.tfdata.spreading import count_rows, spread
from uplift_nb._frameworks.tensorflow.tfdata.tree import BATCHES, READERS, Node

# A cache fits if it takes at most this part of the free memory. All of ours together take less.
FITS, OUR_SHARE, OUR_MOST_BYTES = 0.5, 0.1, 1e9
# Filling one may take this part of the budget. One that would take longer gets a short time.
FILL_SHARE, SHORT_FILL_S = 0.12, 0.7
WEIGHED_ELEMENTS = 32
# These give at most as many elements as they get.
_NEVER_MORE = (
    *("map", "filter", "prefetch", "with_options", "cache", "shuffle", "ignore_errors", "take"),
    *("skip", "shard", "unique", "take_while", "enumerate"),
)


@dataclass(frozen=True)
class Filled:
    node: Node  # gives what the full cache would; if it is not complete, by repeating itself
    is_complete: bool
    total_bytes: float  # NaN if the number of elements is not known
    is_bounded: bool = True  # false if that is an estimate from samples, which can miss any amount


def was_warm(run: Run | None) -> bool:
    """Whether the user's cache served the recorded run. With no record, it is taken to be full."""
    if run is None:
        return True
    stages = run.stages
    pairs = [(s, stages[s.consumer]) for s in stages if s.consumer is not None]
    before, cache = next((p for p in reversed(pairs) if p[1].kind == "cache"), (None, None))
    went_round = run.steps.epoch.max(initial=0) > 0 or any(s.kind == "repeat" for s in stages)
    if before is None or cache is None or not cache.elements > 0:
        return bool(went_round)
    return not before.elements > 0 or bool(went_round and before.elements < 0.75 * cache.elements)


def is_written(cache: Node) -> bool:
    """For a cache in a file. Once it is complete, it is only ever read."""
    name = cache.args.get("filename")
    return bool(name and tf.io.gfile.exists(f"{name}.index"))


def cardinality(node: Node) -> int | None:
    number = int((build(node) if node.is_changed else node.original).cardinality())
    return number if number >= 0 else None


class Caches:
    def __init__(self, context: Context, count: Callable[[Node], int | None]) -> None:
        """`count` may know how many elements a stage gives, where TensorFlow does not."""
        self._context = context
        self._count = count
        self._filled: dict[Any, Filled] = {}
        self._room = min(OUR_SHARE * context.meter.free_bytes(), OUR_MOST_BYTES)

    def filled(self, stage: Node, copy: Callable[[], Node]) -> Filled:
        """What `stage` gives, in memory. `copy` gives a version of it that may be read."""
        # Parallel calls and the order of stages do not change the elements.
        shaping = [n for n in stage.walk() if n.method not in ("prefetch", "with_options", "cache")]
        key = frozenset((id(n.original), n.args.get("batch_size")) for n in shaping)
        if key not in self._filled:
            self._context.announce(f"filling a cache after {stage.label}")
            self._filled[key] = self._fill(stage, copy())
        return self._filled[key]

    def is_too_large(self, filled: Filled) -> bool:
        return filled.total_bytes > FITS * self._context.meter.free_bytes()

    def misfit(self, filled: Filled) -> str | None:
        size, free = units.size(filled.total_bytes), units.size(self._context.meter.free_bytes())
        if not filled.total_bytes >= 0:
            return "its size is unknown, since the data did not end within the budget"
        if self.is_too_large(filled):
            return f"it needs {'' if filled.is_bounded else 'about '}{size}, and {free} are free"
        if not filled.is_bounded:
            return f"its elements vary in size. Samples suggest about {size}, and {free} are free"
        return None

    def _fill(self, stage: Node, copy: Node) -> Filled:
        dataset, budget = build(copy), self._context.budget
        seconds = min(FILL_SHARE * budget.seconds, budget.left_s / 3)
        few = spread(stage, count_rows(stage, WEIGHED_ELEMENTS))
        weighed = sample(build(few), WEIGHED_ELEMENTS, 0.15)
        weighed = weighed if weighed.elements else sample(dataset, WEIGHED_ELEMENTS, 0.15)
        if not weighed.elements:
            return Filled(source(dataset.take(0)), True, 0.0)
        exact = cardinality(stage) or self._count(stage)
        total, most_bytes = exact or self._most_elements(stage, seconds / 3), _most_bytes(stage)
        each_bytes = most_bytes if most_bytes >= 0 else weighed.mean_bytes
        each_bytes += TENSOR_BYTES * len(tf.nest.flatten(weighed.spec))
        room = self._room
        if not total:  # only its end will tell its size
            seconds = min(2 * FILL_SHARE * budget.seconds, budget.left_s / 3)
        if exact and exact * each_bytes > room:
            room /= 8  # it will not be complete, and the next one may
        if exact and (exact * weighed.each_s > 8 * seconds or room < self._room):
            seconds = min(seconds, SHORT_FILL_S)
        held = hold(dataset, room, seconds)
        self._room -= held.size_bytes
        if held.is_all or held.count == cardinality(stage):
            node = source(held.dataset).then("assert_cardinality", expected_cardinality=held.count)
            return Filled(source(build(node)), True, held.size_bytes)
        endless = held.dataset.repeat()
        node = source(endless.take(total) if total else endless)
        return Filled(node, False, total * each_bytes if total else nan, most_bytes >= 0)

    def _most_elements(self, stage: Node, seconds: float) -> int | None:
        """A bound. The records of files are counted, which is far quicker than parsing them."""
        stage = stage.args.get("tree", stage)
        if known := cardinality(stage):
            return known
        if stage.method in (*_NEVER_MORE, *BATCHES):
            most = self._most_elements(stage.inputs[0], seconds)
            return most and ceil(most / stage.args.get("batch_size", 1))
        if stage.method in READERS:
            return count_within(build(stage.without("cache")), seconds)
        return None


def _most_bytes(stage: Node) -> float:
    """Of one element. NaN unless its shapes are fully defined."""
    if stage.method == "batch":
        return float(stage.args["batch_size"] * _most_bytes(stage.inputs[0]))
    dataset = build(stage) if stage.is_changed else stage.original
    return float(sum(map(static_bytes, tf.nest.flatten(dataset.element_spec))))
