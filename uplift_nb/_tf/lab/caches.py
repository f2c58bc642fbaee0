"""Caches of our own, which stand in for the user's and for those that we try."""

from collections.abc import Callable
from dataclasses import dataclass
from math import nan, prod
from typing import Any

import tensorflow as tf

from uplift_nb._core.measurements import Run
from uplift_nb._experiments.race import Track
from uplift_nb._render import units
from uplift_nb._tf.pipeline.building import build
from uplift_nb._tf.pipeline.elements import held, sample, source
from uplift_nb._tf.pipeline.tree import BATCHES, READERS, Node

# A cache fits if it takes at most this part of the free memory. Each of ours takes less.
FITS, OUR_SHARE, OUR_MOST_BYTES = 0.5, 0.1, 1e9
# Filling one may take this part of the budget. One that would take longer gets a short time.
FILL_SHARE, SHORT_FILL_S = 0.12, 0.7
_RECORD_FRAMING_BYTES = {"TFRecordDataset": 16, "TextLineDataset": 1}


@dataclass(frozen=True)
class Filled:
    node: Node  # gives what the full cache would; if it is not complete, by repeating itself
    is_complete: bool
    total_bytes: float  # NaN if the number of elements is not known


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
    number = int(build(node).cardinality())
    return number if number >= 0 else None


class Caches:
    def __init__(self, track: Track, count: Callable[[Node], int | None]) -> None:
        """`count` may know how many elements a stage gives, where TensorFlow does not."""
        self._track = track
        self._count = count
        self._filled: dict[Any, Filled] = {}

    def filled(self, stage: Node, copy: Callable[[], Node]) -> Filled:
        """What `stage` gives, in memory. `copy` gives a version of it that may be read."""
        # Parallel calls and the order of stages do not change the elements.
        shaping = [n for n in stage.walk() if n.method not in ("prefetch", "with_options", "cache")]
        key = frozenset((id(n.original), n.args.get("batch_size")) for n in shaping)
        if key not in self._filled:
            self._track.announce(f"filling a cache after {stage.label}")
            self._filled[key] = self._fill(stage, build(copy()))
        return self._filled[key]

    def misfit(self, filled: Filled) -> str | None:
        free = self._track.meter.free_bytes()
        if not filled.total_bytes >= 0:
            return "its size is unknown, since the data did not end within the budget"
        if filled.total_bytes > FITS * free:
            return f"it needs {units.size(filled.total_bytes)}, and {units.size(free)} are free"
        return None

    def _fill(self, stage: Node, dataset: Any) -> Filled:
        first = sample(dataset, 16, 0.15)
        if not first.elements:
            return Filled(source(dataset.take(0)), True, 0.0)
        # Each tensor has a header, which counts where elements are small.
        each_bytes = first.mean_bytes + 100 * len(tf.nest.flatten(first.spec))
        room = min(OUR_SHARE * self._track.meter.free_bytes(), OUR_MOST_BYTES)
        total = cardinality(stage) or self._count(stage) or _records_in(stage)
        seconds = min(FILL_SHARE * self._track.budget.seconds, self._track.budget.left_s / 3)
        if total and (total * first.each_s > 4 * seconds or total * each_bytes > room):
            seconds = min(seconds, SHORT_FILL_S)
        kept, number, is_complete = held(dataset, max(int(room / each_bytes), 1), seconds)
        if is_complete or number == cardinality(stage):
            node = source(kept).then("assert_cardinality", expected_cardinality=number)
            return Filled(source(build(node)), True, number * each_bytes)
        endless = kept.repeat()
        kept = endless.take(total) if total else endless
        return Filled(source(kept), False, total * each_bytes if total else nan)


def _records_in(stage: Node) -> int | None:
    """At most how many elements come of the files that a reader is given, from their sizes."""
    chain = stage.chain()
    index = next((i for i, node in enumerate(chain) if node.method in READERS), None)
    if index is None or chain[index].args.get("compression_type") or stage.has("repeat"):
        return None
    reader, after = chain[index], chain[index + 1 :]
    if any(n.method not in ("map", "filter", "prefetch", "with_options", *BATCHES) for n in after):
        return None
    files = sample(build(reader.inputs[0].without("cache")), 10_000, 1.0)
    records = sample(build(reader.without("cache")), 64, 0.2)
    if not files.is_all or not records.elements:
        return None
    stored = sum(tf.io.gfile.stat(name.numpy()).length for name in files.elements)
    each = records.mean_bytes + _RECORD_FRAMING_BYTES.get(reader.method, 0)
    return int(stored / each / prod(node.args.get("batch_size", 1) for node in after)) + 1
