"""Makes copies of a pipeline that short turns can measure, and that leave the user's alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import tensorflow as tf

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._experiments.arms import Context, NotRun
from uplift_nb._experiments.batches import Batches, Data
from uplift_nb._experiments.borrowing.reachable import find_reachable
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.job import JobData
from uplift_nb._experiments.recorded import batches_in_epoch
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.recorded_job import RecordedJob
from uplift_nb._frameworks.tensorflow.experiments.backend import explaining_read_errors, first_of
from uplift_nb._frameworks.tensorflow.experiments.caches import (
    Caches,
    Filled,
    cardinality,
    is_written,
    was_warm,
)
from uplift_nb._frameworks.tensorflow.experiments.rotation import Rotation
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.checking import require_rebuildable
from uplift_nb._frameworks.tensorflow.tfdata.elements import ElementSample, examples_in, sample
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name, read
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import batching, final_batches
from uplift_nb._frameworks.tensorflow.tfdata.tree import BATCHES, READERS, WORKING, Node

# A shuffle of elements that cost nothing to make is cut only beyond this size.
LARGEST_CHEAP_SHUFFLE = 20_000
# A shuffle buffer that holds this part of an epoch makes the model wait while it fills.
LARGE_SHUFFLE = 0.2
# A miniature epoch has this many batches, and takes about this long.
FEWEST_BATCHES, MOST_BATCHES, MINIATURE_S = 8, 32, 0.3
# A pass with fewer batches is repeated, since its first is warm-up and its last may be short.
SHORTEST_PASS = 4
LONGEST_SAMPLE_S = 0.4
# A turn that begins at the last moment takes about this many times the pipeline's start.
START_MARGIN = 1.5

_KEEPING_COUNT = ("map", "shuffle", "prefetch", "cache", "with_options", *BATCHES)
_NOTES = {
    "miniature": "A large shuffle buffer was measured on a shortened epoch, so those figures are "
    "estimates.",
    "shrunk": "Shuffle buffers were made smaller for the test, so that it did not wait for them.",
    "estimate": "There was no time to fill a cache, so its speed once full is an estimate.",
    "warm": "The cache was measured warm: full, as it is after the first epoch.",
    "cold": "The cache was measured cold: still filling, as it was in the recorded run.",
}


@dataclass
class _Copy:
    """What is learned while one copy is made."""

    is_probe: bool = False
    whole: bool = False


@dataclass(frozen=True)
class _Place:
    """What lies downstream of a stage."""

    per_batch: int = 1  # of its elements
    is_repeated: bool = False
    options: tuple[Node, ...] = ()


def borrow_pipeline(
    dataset: Any, recorded: RecordedJob | None, is_pure: Callable[[Any], bool]
) -> JobData:
    tree = read(dataset)
    reachable = find_reachable(tree.all_functions(), is_pure=is_pure)
    if not reachable.obstacles:  # for which it is refused in any case
        require_rebuildable(tree, reachable)

    def open_data(context: Context, backend: Backend, run: Run | None) -> Data:
        # An epoch is as long as a pass only if it reached the end of the data.
        epoch = batches_in_epoch(run) if recorded and recorded.has_whole_epochs else None
        with explaining_read_errors():
            return PipelineData(tree, context, run, epoch)

    return JobData("pipeline", dataset, reachable, open_data, tf.nest.flatten(dataset.element_spec))


def pipeline_of(harness: Harness) -> "PipelineData":
    """For a job whose data is known to be a pipeline."""
    return cast(PipelineData, harness.data)


class PipelineData(Data):
    def __init__(self, tree: Node, context: Context, run: Run | None, epoch: int | None) -> None:
        """`run` is the recorded run on this data, and `epoch` the batches that a pass had in it."""
        self.tree = tree
        self.sample_s = min(LONGEST_SAMPLE_S, context.budget.seconds / 30)  # for each look into it
        self.is_warm = was_warm(run)
        self.caches = Caches(context, self._count)
        if stages := final_batches(tree):
            self.batch_size = int(stages[0].args["batch_size"])
        self._epoch = None if tree.has("repeat") else epoch
        self._noted: set[str] = set()
        self._reads = False
        self.length = cardinality(tree.without("repeat")) or self._epoch
        self._rotation = Rotation(tree, self.length, run.step_count if run else 0)
        self.sampled = self._first_batches(tree)
        if not self.sampled.elements:
            raise UpliftError(
                "The dataset is empty. Pass one that gives batches; a `take`, a `filter` or "
                "`drop_remainder=True` may have left none."
            )
        _require_batches(tree, self.sampled)
        self.first = first_of(self.sampled)
        # TensorFlow optimises a pipeline each time that it starts, and a long one takes a while.
        context.budget.keep_back(
            min(START_MARGIN * self.sampled.start_s, context.budget.left_s / 2)
        )

    def batches(
        self, tree: Node | None = None, *, is_rebatched: bool = False, is_rotated: bool = True
    ) -> Batches:
        """`is_rebatched` says that `tree` gives batches of another size than the user's."""
        tree = tree or self.tree
        sampled = self._first_batches(tree) if is_rebatched else self.sampled
        if not sampled.elements:
            raise NotRun("it gives no batch.")
        sizes = [examples_in(batch) or 1 for batch in sampled.elements]
        state = _Copy()
        copy = self._copied(tree, _Place(), state)
        is_short = sampled.is_all and len(sizes) < SHORTEST_PASS
        if is_short:
            copy = copy.then("repeat")
        elif sampled.is_all:
            sizes.pop()  # it is not timed either
        self.times_whole_epochs |= state.whole
        self._reads |= any(map(_reads, copy.walk()))
        return Batches(
            lambda: build(self._rotation.applied(copy) if is_rotated else copy),
            float(np.mean(sizes)),
            whole=state.whole and not is_short,
            used=self._rotation.advance,
        )

    def lengthened(self, fewest_batches: int) -> Batches:
        return self.batches(self.tree.then("repeat"))

    def resized(self, batch_size: int) -> Batches:
        made = self.batches(batching(self.tree, batch_size), is_rebatched=True)
        usual_fill = self.batches().examples / cast(int, self.batch_size)
        if usual_fill > 1.5 * made.examples / batch_size:
            raise NotRun(f"the data fills only batches of {made.examples:,.0f}.")
        return made

    def for_recording(self) -> Batches:
        """It is repeated, so that it makes one run however short a pass is."""
        return self.batches(self.tree.then("repeat"), is_rotated=False)

    def readable(self, tree: Node) -> Node:
        """A copy to look into, which starts quickly and fills no cache."""
        copy = self._rotation.applied(self._copied(tree, _Place(), _Copy(is_probe=True)))
        self._rotation.advance(0)
        return copy

    def head(self, tree: Node, most: int) -> ElementSample:
        return sample(build(self.readable(tree)), most, self.sample_s)

    def skip_on(self, batches: int) -> None:
        """For batches that were read through `readable`."""
        self._reads |= any(map(_reads, self.tree.walk()))
        self._rotation.advance(batches)

    def filled(self, stage: Node, options: tuple[Node, ...] = ()) -> Filled:
        def copy() -> Node:
            node = self._copied(stage, _Place(), _Copy(is_probe=True))
            for setting in options:  # such as the threads that make it quick to fill
                node = setting.on(node)
            return node

        self._rotation.has_reread = True
        return self.caches.filled(stage, copy)

    def notes(self) -> list[str]:
        notes = [note for key, note in _NOTES.items() if key in self._noted]
        return [*notes, self._rotation.note()] if self._reads else notes

    def _first_batches(self, tree: Node) -> ElementSample:
        # Where sizes vary, as with buckets, their mean takes more than a few to learn.
        is_even = final_batches(tree) and tree.chain()[-1].method != "filter"
        most = SHORTEST_PASS + 1 if is_even else 32
        sampled = self.head(tree, most)
        self._rotation.advance(len(sampled.elements))
        length = cardinality(tree)
        return replace(sampled, is_all=True) if length == len(sampled.elements) else sampled

    def _count(self, stage: Node) -> int | None:
        """From the length of a recorded epoch, if every later stage keeps count."""
        chain = self.tree.chain()
        index = next((i for i, n in enumerate(chain) if n.original is stage.original), None)
        if not self._epoch or index is None:
            return None
        after = chain[index + 1 :]
        if any(node.method not in _KEEPING_COUNT for node in after):
            return None
        return self._epoch * int(np.prod([node.args.get("batch_size", 1) for node in after]))

    def _copied(self, node: Node, place: _Place, state: _Copy) -> Node:
        if node.method == "pinned":
            return self._copied(node.args["tree"], place, state)
        if node.method == "cache":
            return self._cache(node, place, state)
        inner = place
        if node.method in BATCHES:
            inner = replace(place, per_batch=place.per_batch * node.args["batch_size"])
        elif node.method == "group_by_window":
            inner = replace(place, per_batch=32)
        elif node.method in ("interleave", "flat_map", "unbatch", *READERS):
            inner = replace(place, per_batch=1, is_repeated=True)
        elif node.method == "repeat":
            inner = replace(place, is_repeated=True)
        elif node.method == "with_options":
            inner = replace(place, options=(node, *place.options))
        node = node.on(*(self._copied(source, inner, state) for source in node.inputs))
        return self._shuffle(node, place, state) if node.method == "shuffle" else node

    def _cache(self, node: Node, place: _Place, state: _Copy) -> Node:
        """An argument `warm` overrides the state in which it is measured."""
        stage = node.inputs[0]
        is_users = node.original is not None
        is_warm = node.args.get("warm", self.is_warm or not is_users)
        if is_users and "warm" not in node.args:
            self._noted.add("warm" if is_warm else "cold")
        if is_warm and is_written(node):
            source = self._copied(stage, place, _Copy(is_probe=True))
            return source.then("cache", filename=node.args["filename"])
        if state.is_probe:
            return self._copied(stage, place, state)
        if is_warm:
            filled = self.filled(stage, place.options)
            self._noted |= set() if filled.is_complete else {"estimate"}
            return filled.node
        # A cold cache only passes elements on. A real one would warn as each turn left it unfilled.
        return self._copied(stage, replace(place, is_repeated=True), state).then("repeat")

    def _shuffle(self, node: Node, place: _Place, state: _Copy) -> Node:
        source, size = node.inputs[0], node.args["buffer_size"]
        node = node.with_args(seed=None, reshuffle_each_iteration=None)
        total = cardinality(source) or self._count(source)
        size = min(size, total or size) if size > 0 else total or np.inf
        is_costly = source.has(*WORKING)
        is_large = total and size >= LARGE_SHUFFLE * total and is_costly
        if total and is_large and not (state.is_probe or place.is_repeated or source.has("repeat")):
            batches = int(MINIATURE_S / max(self.sampled.each_s, 1e-3))
            epoch = place.per_batch * min(max(batches, FEWEST_BATCHES), MOST_BATCHES)
            epoch = min(epoch, total - total % place.per_batch)
            if epoch >= SHORTEST_PASS * place.per_batch:
                state.whole = True
                self._noted |= {"miniature"} if epoch + place.per_batch <= total else set()
                node = node.on(source.then("take", count=epoch))
                return node.with_args(buffer_size=max(round(size * epoch / total), 1))
        most = place.per_batch if is_costly else LARGEST_CHEAP_SHUFFLE
        if size <= most:
            return node
        self._noted |= set() if state.is_probe else {"shrunk"}
        return node.with_args(buffer_size=most)


def _reads(node: Node) -> bool:
    """Python code may read anything."""
    if node.method == "source":
        return class_name(node.original) in ("Csv", "Load", "Sql")
    effects = node.effects
    return node.method in READERS or effects.reads_files or effects.python


def _require_batches(tree: Node, sampled: ElementSample) -> None:
    if tree.has(*BATCHES, "group_by_window", "rebatch") and tree.method != "unbatch":
        return
    parts = tf.nest.flatten(sampled.elements[0])
    sizes = {examples_in(part) for part in parts if part is not None}
    if None in sizes or len(sizes) > 1:
        raise UpliftError(
            "The dataset is not batched: its elements are single examples. "
            "Pass `dataset.batch(32)`, or another size."
        )
