"""Changes to a pipeline. Whether one is safe for a given function is for the `Judge` to say."""

import os
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from uplift_nb._frameworks.tensorflow.tfdata.tree import (
    AUTOTUNE,
    BATCHES,
    READERS,
    WORKING,
    Node,
    linked,
)

THREAD_POOL = "threading.private_threadpool_size"
_OPTIMIZATION = "experimental_optimization."
NO_PARALLEL_MAPS = {f"{_OPTIMIZATION}map_parallelization": False}
# TensorFlow works ahead in all three ways unless it is told not to.
NOTHING_AHEAD = NO_PARALLEL_MAPS | {
    f"{_OPTIMIZATION}inject_prefetch": False,
    f"{_OPTIMIZATION}map_and_batch_fusion": False,
}
PARALLEL = ("map", "interleave", "flat_map", *READERS)

Test = Callable[[Node], bool]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def last_stage(tree: Node) -> Node:
    return last_stage(tree.inputs[0]) if tree.method == "with_options" else tree


def prefetching(tree: Node, depth: int) -> Node:
    last = last_stage(tree)
    if last.method == "prefetch":
        return tree.swapped(last, last.with_args(buffer_size=depth))
    return tree.then("prefetch", buffer_size=depth)


def with_threads(tree: Node, calls: int) -> Node:
    """Calls that block take a thread each, and tf.data's own pool has only one for each core."""
    return tree.then("with_options", **{THREAD_POOL: calls}) if calls > cores() else tree


def in_parallel(node: Node, calls: int, *, unordered: bool = False) -> Node:
    """`unordered` says that the options let parallel stages give their elements in any order.

    Maps and interleaves keep their order. Readers and `flat_map` then mix their inputs.
    """
    is_serial = "num_parallel_calls" not in node.args
    order = {"deterministic": True} if unordered and is_serial else {}
    if node.method in READERS:
        return node.with_args(num_parallel_reads=calls)
    if node.method == "map":
        return node.with_args(num_parallel_calls=calls, synchronous=None, **order)
    if node.method == "flat_map":
        args = {**node.args, "cycle_length": max(calls, cores()), "num_parallel_calls": calls}
        return Node("interleave", node.inputs, args | order, node.original, is_changed=True)
    if "cycle_length" not in node.args and not is_serial:
        return node  # its cycle, and so its order, would follow the number of calls
    cycle = node.args.get("cycle_length", cores())
    calls = calls if calls == AUTOTUNE else min(calls, cycle)
    return node.with_args(cycle_length=cycle, num_parallel_calls=calls, **order)


def in_series(node: Node) -> Node:
    if node.method in READERS:
        return node.with_args(num_parallel_reads=None)
    return node.with_args(
        num_parallel_calls=None, deterministic=None, use_unbounded_threadpool=None
    )


def autotuned_everywhere(tree: Node) -> Node:
    def change(node: Node) -> Node:
        if node.method in ("map", "interleave"):
            return node.with_args(num_parallel_calls=AUTOTUNE, synchronous=None)
        return in_parallel(node, AUTOTUNE) if node.method in READERS else node

    return prefetching(tree.rewritten(change), AUTOTUNE)


def final_batches(tree: Node) -> list[Node]:
    """The stages that set the size of the batches that come out; none if that is not so simple."""
    if tree.method in BATCHES:
        return [tree]
    if tree.method in ("unbatch", "rebatch", "flat_map", "interleave", "group_by_window", "window"):
        return []
    sources = tree.inputs[1:] if tree.method == "choose_from_datasets" else tree.inputs
    found = [final_batches(source) for source in sources]
    return [node for nodes in found for node in nodes] if all(found) else []


def batching(tree: Node, size: int) -> Node:
    for node in final_batches(tree):
        tree = tree.swapped(node, node.with_args(batch_size=size))
    return tree


def shuffling_early(tree: Node, may_pass: Test) -> Node:
    """Moves each shuffle before the maps that feed it. The order of elements stays the same."""

    def change(node: Node) -> Node:
        before = node.inputs[0] if node.method == "shuffle" else None
        if before and before.method == "map" and may_pass(before):
            return before.on(change(node.on(*before.inputs)))
        return node

    return tree.rewritten(change)


def batching_early(tree: Node, may_pass: Callable[[Node, Node], bool]) -> Node:
    """Moves maps behind the batch that follows them. `may_pass` is given the map and the batch."""

    def change(batch: Node) -> Node:
        if batch.method != "batch":
            return batch
        chain = batch.inputs[0].chain()
        index = len(chain) - 1
        while index and chain[index].method in ("shuffle", "repeat", "take", "skip", "prefetch"):
            index -= 1
        if not index or chain[index].method != "map" or not may_pass(chain[index], batch):
            return batch
        mapping = chain.pop(index)
        return mapping.on(change(batch.on(linked(chain))))

    return tree.rewritten(change)


def reshuffles(node: Node) -> bool:
    if node.method == "random":
        return bool(node.args.get("rerandomize_each_iteration") or "seed" not in node.args)
    return node.method == "shuffle" and node.args.get("reshuffle_each_iteration", True)


class CachePlace(NamedTuple):
    stage: Node  # all that comes before the cache
    tree: Node


def cache_places(tree: Node) -> list[CachePlace]:
    """Where a new cache would save work, and freeze no order. The earliest comes first."""
    chain = tree.chain()
    first = max((i + 1 for i, node in enumerate(chain) if node.method == "cache"), default=0)
    # Before `ignore_errors`, filling a cache alone would end at the first bad element.
    earliest = max((i for i, node in enumerate(chain) if node.method == "ignore_errors"), default=0)
    places, has_work = [], False
    for index, node in list(enumerate(chain))[first:]:
        is_join = len(node.inputs) > 1 or node.method == "pinned"
        works = node.method in WORKING or (is_join and node.args.get("tree", node).has(*WORKING))
        has_work |= works
        is_place = works or (has_work and node.method in ("take", "ignore_errors", *BATCHES))
        if is_place and index >= earliest and (place := cache_at(chain, index + 1)):
            places.append(place)
    return places


def moves_behind_cache(node: Node) -> bool:
    return node.method == "repeat" or reshuffles(node)


def cache_at(chain: list[Node], end: int) -> CachePlace | None:
    """Shuffles and repeats before it move behind it, where they give the same elements."""
    kept, moved = [chain[0]], list[Node]()
    for node in chain[1:end]:
        if moves_behind_cache(node):
            moved.append(node)
        elif node.method == "with_options" or not moved or _commutes(node, moved):
            kept.append(node)
        else:
            return None
    head = chain[0].args.get("tree", chain[0])
    is_cut = any(node.method == "take" for node in kept)
    if any(reshuffles(node) or (is_endless(node) and not is_cut) for node in head.walk()):
        return None
    # An earlier cache in memory would hold its elements for nothing.
    kept = [node for node in kept if node.method != "cache" or node.args]
    stage = linked(kept)
    return CachePlace(stage, linked([stage.then("cache"), *moved, *chain[end:]]))


def is_endless(node: Node) -> bool:
    if node.method == "source":
        return bool(node.original.cardinality() == tf.data.INFINITE_CARDINALITY)
    return node.method == "random" or (node.method == "repeat" and "count" not in node.args)


def _commutes(node: Node, moved: list[Node]) -> bool:
    only_repeats = all(other.method == "repeat" for other in moved)
    is_sequential = node.method in READERS and "num_parallel_reads" not in node.args
    return node.method in ("map", "prefetch") or (
        only_repeats
        and (is_sequential or node.method in ("filter", "flat_map", "unbatch", "ignore_errors"))
    )
