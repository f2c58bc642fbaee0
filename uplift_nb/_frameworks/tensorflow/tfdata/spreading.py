"""Makes a small copy of a pipeline whose elements come from all over its source."""

from math import prod

import tensorflow as tf

from uplift_nb._frameworks.tensorflow.tfdata.elements import source
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node

WHOLE_BATCHES = 3
_CUTS = ("take", "skip", "shard")
_ONE_FOR_ONE = ("map", "prefetch", "cache", "with_options", "shuffle", "zip", *_CUTS)
_LARGEST_SHUFFLE = 16


def count_rows(node: Node, fewest: int) -> int:
    """So many rows give several whole elements of this stage, even if those are batches."""
    return max(
        fewest, WHOLE_BATCHES * prod(each.args.get("batch_size", 1) for each in node.chain())
    )


def spread(node: Node, count: int, cuts: tuple[Node, ...] = ()) -> Node:
    """Each list of examples or of files gives `count` of its rows.

    Shuffles with no seed are left out, so that two such copies can be compared. `cuts` are the
    stages further down that choose rows by position: what they leave out is no training data.
    """
    if node.method == "pinned":
        return spread(node.args["tree"], count, cuts)
    if node.method in _CUTS and _is_list(node):
        return spread(node.inputs[0], count, (node, *cuts))
    if node.method == "source":
        return _picked(node, count, cuts) if _is_list(node) else node
    node = node.on(*(spread(part, count, cuts) for part in node.inputs))
    if node.method == "shuffle" and "seed" in node.args:
        size = node.args["buffer_size"]
        return node.with_args(buffer_size=size if 0 < size < _LARGEST_SHUFFLE else _LARGEST_SHUFFLE)
    return node.inputs[0] if node.method in ("shuffle", "cache") else node


def _is_list(node: Node) -> bool:
    if node.method == "source":
        specs = tf.nest.flatten(node.original.element_spec)
        is_dense = all(type(spec) is tf.TensorSpec for spec in specs)
        return is_dense and class_name(node.original) in ("TensorSlice", "Range")
    if node.method == "pinned":
        return _is_list(node.args["tree"])
    return node.method in _ONE_FOR_ONE and all(map(_is_list, node.inputs))


def _picked(node: Node, count: int, cuts: tuple[Node, ...]) -> Node:
    dataset = node.original
    rows = range(int(dataset.cardinality()))
    for cut in cuts:
        if cut.method == "shard":
            rows = rows[cut.args["index"] :: cut.args["num_shards"]]
        else:
            end = cut.args["count"] if cut.args["count"] >= 0 else len(rows)
            rows = rows[:end] if cut.method == "take" else rows[end:]
    chosen = tf.constant([rows[place] for place in _places(len(rows), count)], tf.int64)
    if class_name(dataset) == "Range":
        parts = [tf.cast(dataset._start + chosen * dataset._step, dataset.element_spec.dtype)]
    else:
        parts = [tf.gather(tensor, chosen) for tensor in dataset._tensors]
    packed = tf.nest.pack_sequence_as(dataset.element_spec, parts)
    return source(tf.data.Dataset.from_tensor_slices(packed))


def _places(length: int, count: int) -> list[int]:
    """Both ends, and then ever finer halves, so that even the first few span it all."""
    bits = max(count - 1, 1).bit_length()
    fractions = [int(f"{n:0{bits}b}"[::-1], 2) / 2**bits for n in range(2**bits)]
    places = [length - 1, *(int(fraction * length) for fraction in fractions)]
    return list(dict.fromkeys(places))[: min(count, length)]
