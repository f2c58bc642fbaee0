"""Keeps the orders of shuffles. Two branches with one seed may rely on staying in step."""

from collections import Counter

from tensorflow.python.framework import random_seed

from uplift_nb._frameworks.tensorflow.tfdata.rewrites import Test, is_endless, reshuffles
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node


def has_seeded_order(node: Node) -> bool:
    """Whether it counts the passes that were made over it, and takes its order from that."""
    return reshuffles(node) and "seed" in node.args


def pin(tree: Node, is_repeatable: Test = lambda node: False) -> Node:
    """Marks the stages that a copy could not stand in for. Those are shared with the user's."""
    uses = Counter(id(node.original) for node in tree.walk())

    def must_stay(node: Node) -> bool:
        if node.method == "cache":  # it holds what was drawn or read as it filled
            return not all(map(is_repeatable, node.inputs[0].walk()))
        if node.method not in ("shuffle", "random"):
            return node.method == "opaque"
        if uses[id(node.original)] > 1:  # its two readers take turns at one count of passes
            return True
        if "seed" not in node.args:  # a fixed order often splits training from validation
            return not reshuffles(node)
        return bool(random_seed.get_seed(node.args["seed"])[0] != int(node.original._seed))

    staying = {node for node in tree.walk() if must_stay(node)}
    # A copy counts from the first pass again, so either all seeded orders are copied, or none.
    if any(has_seeded_order(part) for node in staying for part in node.walk()):
        staying.update(filter(has_seeded_order, tree.walk()))

    def pinned(node: Node) -> Node:
        if node in staying:
            return Node("pinned", (), {"tree": node}, node.original)
        return node.on(*map(pinned, node.inputs))

    return pinned(tree)


def keeps_seeded_orders(before: Node, after: Node) -> bool:
    """TensorFlow fuses a shuffle with a `repeat` just after it, and counts passes otherwise."""
    orders = [node for node in before.walk() if has_seeded_order(node)]
    if len(orders) == 1 and any(map(is_endless, before.chain())):
        return True  # training makes one pass, and the first is the same either way
    return not orders or _fused(before) == _fused(after)


def _fused(tree: Node) -> set[int]:
    repeated = (node.inputs[0] for node in tree.walk() if node.method == "repeat")
    return {id(node.original) for node in repeated if has_seeded_order(node)}
