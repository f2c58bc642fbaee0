"""The last checks on a tuned pipeline: on its elements, and on the code that is to be pasted."""

import io
import linecache
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

import tensorflow as tf

from uplift_nb._core.parsing import compile_quietly
from uplift_nb._frameworks.tensorflow.tfdata import code
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.elements import are_same, sample
from uplift_nb._frameworks.tensorflow.tfdata.equivalence import is_same_pipeline
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge, unpinned
from uplift_nb._frameworks.tensorflow.tfdata.names import Names
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.spreading import WHOLE_BATCHES, count_rows, spread
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node

FEWEST_EXAMPLES = 64


class Reference:
    """What the user's pipeline gives for samples from the whole of its source."""

    def __init__(self, judge: Judge, seconds: float) -> None:
        tree = judge.tree
        self._spec = tree.original.element_spec
        self._seconds = seconds
        self._count = count_rows(tree, FEWEST_EXAMPLES)
        is_loose = tree.original.options().deterministic is False or any(
            node.args.get("deterministic") is False for node in tree.walk()
        )
        # Shuffles only reorder. Where anything else is random, two passes cannot be compared.
        is_fixed = all(judge.is_repeatable(n) or n.method == "shuffle" for n in unpinned(tree))
        self._passes = self._passes_over(tree) if is_fixed and not is_loose else []

    def is_matched_by(self, tree: Node, *, keeps_order: bool = True) -> bool:
        if tf.nest.flatten(build(tree).element_spec) != tf.nest.flatten(self._spec):
            return False
        if not (keeps_order and self._passes):
            return True
        pairs = list(zip(self._passes, self._passes_over(tree), strict=False))
        return bool(pairs) and all(are_same(*pair) for pair in pairs)

    def _passes_over(self, tree: Node) -> list[Any]:
        """A second one shows whether seeded shuffles go on alike."""
        try:
            dataset = build(spread(tree, self._count))
            first = sample(dataset, self._count, self._seconds, 1)
            again = [sample(dataset, WHOLE_BATCHES, self._seconds, 1)] if first.is_all else []
        except tf.errors.OpError:
            return []
        return [found.elements for found in (first, *again) if found.elements]


def checked_code(
    tree: Node,
    original: Any,
    namespace: Mapping[str, Any],
    matches: Callable[[Node], bool] = lambda tree: True,
) -> str | None:
    """Code that, run as it would be when pasted, makes the very pipeline that was measured."""
    expected = read(build(tree))
    # Code for a dataset that has no name says which name to give it.
    stand_in = {Names(namespace).unused("dataset", set()): original}
    for text, target in code.versions(tree, original, namespace):
        names = {**namespace, **stand_in}
        try:
            _run_as_cell(text, names)
            pasted = read(names[target])
        except Exception:  # whatever the user's functions raise as they are traced again
            continue
        if is_same_pipeline(expected, pasted) and matches(pasted):
            return text
    return None


def _run_as_cell(text: str, names: dict[str, Any]) -> None:
    """AutoGraph converts a lambda, and what that calls, only where it finds the source."""
    file = f"<tuned code {hash(text):x}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    try:
        with redirect_stdout(io.StringIO()):  # Keras's loaders say how many files they found
            exec(compile_quietly(text, file), names)
    finally:
        linecache.cache.pop(file, None)
