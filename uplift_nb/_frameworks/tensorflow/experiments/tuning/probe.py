"""Runs single stages on samples from the whole source: to time them, and to check the judge.

Elements that agree prove nothing, so no change rests on this alone. Elements that differ veto it.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, TypeVar

import tensorflow as tf

from uplift_nb._experiments.arms import Budget
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData
from uplift_nb._frameworks.tensorflow.tfdata import rewrites
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.elements import (
    ElementSample,
    are_same,
    sample,
    serial,
    source,
)
from uplift_nb._frameworks.tensorflow.tfdata.equivalence import is_same_function
from uplift_nb._frameworks.tensorflow.tfdata.spreading import count_rows, spread
from uplift_nb._frameworks.tensorflow.tfdata.tree import PASSING, Node

# Running single stages may take this part of the budget in all.
SHARE = 0.25
ELEMENTS, FEWEST_ELEMENTS = 48, 4
CHECKED_CALLS, CHECKED_BATCH = 8, 7
# A stage that takes this much longer than a bare fetch is worth running in parallel.
COSTLY_S = 5e-5
# A graph whose tensors hold fewer values than this in all is not timed.
FEW_VALUES = 2000

T = TypeVar("T")


def _once(fallback: T) -> Callable[[Callable[["Probe", Node], T]], Callable[["Probe", Node], T]]:
    """Asks about the stage as the user wrote it, and remembers the answer.

    `fallback` is that for a stage that does not run alone, and for any when time has run out.
    """

    def decorate(method: Callable[["Probe", Node], T]) -> Callable[["Probe", Node], T]:
        @functools.wraps(method)
        def wrapper(self: "Probe", node: Node) -> T:
            node = self.users.get(id(node.original), node)
            if (method, node) not in self.answers:
                start, left_s = self.budget.clock(), self.left_s
                has_time = left_s > 0 and self.budget.left_s > 0
                try:
                    self.answers[method, node] = method(self, node) if has_time else fallback
                except (tf.errors.OpError, TypeError, ValueError):
                    self.answers[method, node] = fallback
                self.left_s = left_s - (self.budget.clock() - start)
            answer: T = self.answers[method, node]
            return answer

        return wrapper

    return decorate


class Probe:
    def __init__(self, data: PipelineData, budget: Budget) -> None:
        self.users = {id(node.original): node for node in data.tree.walk()}
        self.answers: dict[tuple[Any, Node], Any] = {}
        self.budget = budget
        self.left_s = SHARE * budget.seconds
        self._data = data
        self._outputs: dict[Node, ElementSample] = {}

    @_once(True)
    def has_several(self, node: Node) -> bool:
        return len(self._output(node).elements) > 1

    def is_costly(self, node: Node) -> bool:
        return node.method != "map" or (not _is_tiny(node) and self._is_slow(node))

    def waits(self, node: Node) -> bool:
        """Opening a file may be what is slow, and a short sample would not show it."""
        can_wait = node.effects.python or node.effects.reads_files
        return node.method != "map" or (can_wait and self._leaves_cores_idle(node))

    @_once(False)
    def is_inconsistent(self, node: Node) -> bool:
        """Whether its Python code gives other results a second time: backwards, and in threads."""
        if not node.effects.python:
            return False
        first = self._output(node)
        if node.method != "map":
            return not are_same(first.elements, self._observed(self._alone(node)).elements)
        inputs = self._output(node.inputs[0])
        backwards = replace(inputs, elements=inputs.elements[: len(first.elements)][::-1])
        parallel = rewrites.in_parallel(node.on(backwards.in_memory()), CHECKED_CALLS)
        parallel = rewrites.with_threads(parallel.with_args(deterministic=True), CHECKED_CALLS)
        if len(first.elements) < len(inputs.elements) and first.is_all:
            return False  # some failed, and were ignored, so the results cannot be paired
        try:
            second = sample(serial(build(parallel)), ELEMENTS, 0, ELEMENTS)
        except tf.errors.OpError:
            return True
        return not are_same(first.elements, second.elements[::-1])

    @_once(False)
    def gives_same_batches(self, node: Node) -> bool:
        """Whether the map, traced anew for batches, gives the batches that it would have."""
        inputs, alone = self._output(node.inputs[0]).in_memory(), rewrites.in_series(node)
        expected = build(alone.on(inputs).then("batch", batch_size=CHECKED_BATCH))
        try:
            found = build(alone.on(inputs.then("batch", batch_size=CHECKED_BATCH)))
        except Exception:  # whatever the user's function raises on a batch
            return False
        if found.element_spec != expected.element_spec:
            return False
        return are_same(*(self._observed(source(data)).elements for data in (expected, found)))

    @_once(False)
    def is_traced_alike(self, node: Node) -> bool:
        """Whether a trace for batches has the ops and constants of the user's own."""
        batches = source(node.inputs[0].original).then("batch", batch_size=CHECKED_BATCH)
        try:
            return is_same_function(node.functions[0], build(node.on(batches))._map_func)
        except Exception:  # whatever the user's function raises on a batch
            return False

    @_once(True)
    def _is_slow(self, node: Node) -> bool:
        output = self._output(node)
        return not output.is_timed or output.each_s > self._fetch_s + COSTLY_S

    @_once(True)
    def _leaves_cores_idle(self, node: Node) -> bool:
        output = self._output(node)
        return not output.is_timed or output.cpu_each_s < 0.6 * output.each_s

    @functools.cached_property
    def _fetch_s(self) -> float:
        return self._observed(source(tf.data.Dataset.range(ELEMENTS).map(lambda i: i))).each_s

    def _output(self, node: Node) -> ElementSample:
        """Of a stage that is worth timing, the time is its own."""
        if node not in self._outputs:
            self._outputs[node] = self._take_output(node)
        return self._outputs[node]

    def _take_output(self, node: Node) -> ElementSample:
        if node.method in PASSING and node.method not in ("take", "skip", "shard"):
            found = self._output(node.inputs[0])
            if node.method == "repeat" and found.is_all:
                elements = list(islice(cycle(found.elements), ELEMENTS))
                return replace(found, elements=elements, is_all=False)
            return found
        if (found := self._observed(self._alone(node))).elements:
            return found
        return self._observed(self._data.readable(node))  # as after a strict filter

    def _alone(self, node: Node) -> Node:
        if node.method != "map" or _is_tiny(node):
            return spread(node, count_rows(node, ELEMENTS))
        return rewrites.in_series(node).on(self._output(node.inputs[0]).in_memory())

    def _observed(self, tree: Node) -> ElementSample:
        tree = tree.then("ignore_errors") if self._data.tree.has("ignore_errors") else tree
        return sample(serial(build(tree)), ELEMENTS, self._data.sample_s, FEWEST_ELEMENTS)


def _is_tiny(node: Node) -> bool:
    graph = node.functions[0].function.graph
    tensors = [tensor for op in graph.get_operations() for tensor in op.outputs]
    sizes = [tensor.shape.num_elements() for tensor in tensors]
    is_plain = not (node.effects.python or graph._functions)
    is_plain = is_plain and all(tensor.dtype != tf.string for tensor in tensors)
    return is_plain and None not in sizes and sum(sizes) < FEW_VALUES
