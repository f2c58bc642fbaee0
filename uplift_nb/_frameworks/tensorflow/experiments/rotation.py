"""Starts each turn further on in the data, so that it does not read what is in memory already."""

from math import ceil

from uplift_nb._experiments.batches import UNSEEN, WARM
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name
from uplift_nb._frameworks.tensorflow.tfdata.tree import READERS, Node

# Skipping takes some microseconds for each element.
MOST_SKIPPED = 100_000
# What buffers may have read beyond the last step: batches, and files that are open side by side.
BATCHES_AHEAD, FILES_AHEAD = 4, 16
MOSTLY_UNSEEN = 0.2


class Rotation:
    def __init__(self, tree: Node, length: int | None, batches_read: int) -> None:
        head = tree.chain()[0]
        is_list = head.method == "source" and class_name(head.original) in ("TensorSlice", "Range")
        # What lies beyond a `take` or before a `skip` may not be training data.
        self._head = head if is_list and not tree.has("take", "skip", "shard") else None
        self._size = int(head.original.cardinality()) if self._head else 0
        self._per_batch = self._size / length if length else None
        self._opens_files = tree.has("interleave", "flat_map", *READERS)
        self._is_shuffled = tree.has("shuffle")
        self._position = 0
        self.has_reread = False  # as filling a cache does
        if batches_read:
            self.advance(batches_read)

    def advance(self, batches: int) -> None:
        ahead = ceil((1.5 * batches + BATCHES_AHEAD) * (self._per_batch or 0))
        self._position += max(ahead, 1) + (FILES_AHEAD if self._opens_files else 0)

    def applied(self, tree: Node) -> Node:
        skipped = self._position % min(self._size, MOST_SKIPPED) if self._size else 0
        if not self._head or not skipped:
            return tree
        rest, first = self._head.then("skip", count=skipped), self._head.then("take", count=skipped)
        return tree.swapped(self._head, Node("concatenate", (rest, first), is_changed=True))

    def note(self) -> str:
        if self.has_reread or not self._per_batch or self._position > min(self._size, MOST_SKIPPED):
            return WARM
        if not self._is_shuffled:
            return UNSEEN
        if self._position <= MOSTLY_UNSEEN * self._size:
            return "The data is shuffled and large, so most of what was read was new."
        return WARM
