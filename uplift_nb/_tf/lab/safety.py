"""Times each stage alone, and tries on real elements whether a change to it keeps its results.

A risk is a clause that says why not, or None.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice, pairwise
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from uplift_nb._tf.borrowing.randomness import Generators
from uplift_nb._tf.borrowing.reach import comes_from, instructions, reach
from uplift_nb._tf.lab.pipeline_data import PipelineData
from uplift_nb._tf.pipeline import rewrites
from uplift_nb._tf.pipeline.building import build
from uplift_nb._tf.pipeline.elements import Sample, are_same, in_memory, sample, serial, source
from uplift_nb._tf.pipeline.tree import PASSING, READERS, Node

ELEMENTS, FEWEST_ELEMENTS = 48, 4
CHECKED_CALLS = 8
# A stage that takes this much longer than a bare fetch is worth running in parallel.
COSTLY_S = 5e-5

_UNCHECKED: str | None = "it could not be tried on real elements"

T = TypeVar("T")


def _once(method: Callable[["Safety", Node], T]) -> Callable[["Safety", Node], T]:
    """Asks about the stage as the user wrote it, and remembers the answer."""

    @functools.wraps(method)
    def wrapper(self: "Safety", node: Node) -> T:
        node = self.users.get(id(node.original), node)
        key = (method.__name__, node)
        if key not in self.answers:
            self.answers[key] = method(self, node)
        answer: T = self.answers[key]
        return answer

    return wrapper


def _or_else(answer: T) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Some stages do not run alone, or fail on an element. Nothing is known of those."""

    def decorate(method: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(method)
        def wrapper(*args: Any) -> T:
            try:
                return method(*args)
            except (tf.errors.OpError, TypeError, ValueError):
                return answer

        return wrapper

    return decorate


class Safety:
    def __init__(self, data: PipelineData, generators: Generators) -> None:
        self.users = {id(node.original): node for node in data.tree.walk()}
        self.answers: dict[tuple[str, Node], Any] = {}
        self._data = data
        self._generators = generators

    def output(self, node: Node, most: int = ELEMENTS) -> Sample:
        if most == ELEMENTS:
            return self._output(node)
        return sample(build(self._data.readable(node)), most, self._data.sample_s)

    @_or_else(False)
    def has_several(self, node: Node) -> bool:
        return len(self._output(node).elements) > 1

    @_or_else(False)
    def is_costly(self, node: Node) -> bool:
        return node.method != "map" or self._output(node).each_s > self._fetch_s + COSTLY_S

    @_or_else(False)
    def waits(self, node: Node) -> bool:
        """Opening a file may be what is slow, and a short sample would not show it."""
        output = self._output(node)
        return node.method != "map" or output.cpu_each_s < 0.6 * output.each_s

    def cache_risk(self, stage: Node) -> str | None:
        for node in stage.walk():
            if node.method == "pinned" and (risk := self.cache_risk(node.args["tree"])):
                return risk
            if not self.is_repeatable(node):
                return f"it would freeze `{node.label}`, whose results differ from pass to pass"
        return None

    @_once
    @_or_else(False)
    def is_repeatable(self, node: Node) -> bool:
        effects = node.effects
        if node.method == "opaque" or rewrites.reshuffles(node) or not effects.is_repeatable:
            return False
        if not effects.python:
            return True
        # A rare augmentation may change none of the elements that are tried, but it draws for all.
        before = self._generators.fingerprint()
        again = self._observed(self._alone(node))
        has_drawn = before != self._generators.fingerprint() or _seeds_itself(node)
        return not has_drawn and are_same(self._output(node).elements, again.elements)

    @_once
    @_or_else(_UNCHECKED)
    def parallel_risk(self, node: Node) -> str | None:
        effects = node.effects
        if "num_parallel_calls" in node.args or "num_parallel_reads" in node.args:
            return None
        if effects.seeded or (effects.writes_variables and not _has_unseeded_layers(node)):
            return "its seeded random numbers or its state would reach other elements in each run"
        if effects.other_state:
            return "it keeps state from one element to the next"
        if effects.python and not self.is_repeatable(node):
            return "its Python code is random or keeps state, so its results would change"
        if node.method in ("flat_map", *READERS) or not self.is_repeatable(node):
            return None
        parallel = rewrites.in_parallel(self._alone(node), CHECKED_CALLS, unordered=True)
        found = self._observed(rewrites.with_threads(parallel, CHECKED_CALLS))
        is_same = are_same(self._output(node).elements, found.elements)
        return None if is_same else "its results changed when that was tried"

    @_once
    def takes_batches(self, node: Node) -> bool:
        """Whether the function runs on a batch, and gives a batch of the same shapes."""
        try:
            inputs = self._input(node)
            ours = self._alone(node).on(inputs.then("batch", batch_size=3))
            theirs = self._alone(node).then("batch", batch_size=3)
            specs = [tf.nest.flatten(build(tree).element_spec) for tree in (ours, theirs)]
            return specs[0] == specs[1] and bool(sample(build(ours), 1, 0, 1).elements)
        except Exception:  # whatever the user's function raises on a batch
            return False

    @_once
    @_or_else(_UNCHECKED)
    def batching_risk(self, node: Node) -> str | None:
        """For a map that `takes_batches`."""
        if not self.is_repeatable(node):
            return "a whole batch may then share one random draw"
        inputs = self._output(node.inputs[0])
        elements = inputs.elements[: 4 * FEWEST_ELEMENTS + 1]
        # Real examples may agree, say, in their maximum, and so hide that the function mixes them.
        unlike = [_scaled(element, 1 / (1 + index)) for index, element in enumerate(elements)]
        for some, size in ((inputs.elements, 7), (elements, 2), (unlike, 5)):
            feed = source(in_memory(some, inputs.spec))
            theirs = self._alone(node).on(feed).then("batch", batch_size=size)
            ours = self._alone(node).on(feed.then("batch", batch_size=size))
            try:
                expected = self._observed(theirs)
            except tf.errors.OpError:
                continue  # it does not take made-up elements
            try:
                is_same = are_same(expected.elements, self._observed(ours).elements)
            except tf.errors.OpError:
                is_same = False
            if not is_same:
                return "its results changed when that was tried"
        return None

    @functools.cached_property
    def _fetch_s(self) -> float:
        return self._observed(source(tf.data.Dataset.range(ELEMENTS).map(lambda i: i))).each_s

    @_once
    def _output(self, node: Node) -> Sample:
        if node.method in PASSING:
            found = self._output(node.inputs[0])
            if node.method == "repeat" and found.is_all:
                elements = list(islice(cycle(found.elements), ELEMENTS))
                return replace(found, elements=elements, is_all=False)
            return found
        if node.method != "opaque" and (found := self._observed(self._alone(node))).elements:
            return found
        return self._observed(self._data.readable(node))  # as after a strict filter

    @_once
    def _input(self, node: Node) -> Node:
        return self._output(node.inputs[0]).in_memory()

    @_once
    def _alone(self, node: Node) -> Node:
        specs = tf.nest.flatten([source.original.element_spec for source in node.inputs])
        if len(node.inputs) != 1 or any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
            return self._data.readable(node)
        is_parallel = node.method == "map" or "cycle_length" in node.args
        return (rewrites.in_series(node) if is_parallel else node).on(self._input(node))

    def _observed(self, tree: Node) -> Sample:
        tree = tree.then("ignore_errors") if self._data.tree.has("ignore_errors") else tree
        return sample(serial(build(tree)), ELEMENTS, self._data.sample_s, FEWEST_ELEMENTS)


def _scaled(element: Any, factor: float) -> Any:
    def scale(part: Any) -> Any:
        if not isinstance(part, tf.Tensor) or not (part.dtype.is_floating or part.dtype.is_integer):
            return part
        return tf.cast(np.asarray(part, np.float64) * factor, part.dtype)

    return tf.nest.map_structure(scale, element)


def _reached(node: Node) -> Any:
    return reach(function._func for function in node.functions)


def _has_unseeded_layers(node: Node) -> bool:
    """Keras's random layers keep state, but with no seed set there is no result to keep."""
    reached = [value for _, value in _reached(node)]
    if any(isinstance(value, tf.Variable | tf.random.Generator) for value in reached):
        return False
    seeds = [v.seed for v in reached if comes_from(v, "keras") and hasattr(v, "seed")]
    return bool(seeds) and context.global_seed() is None and all(seed is None for seed in seeds)


def _seeds_itself(node: Node) -> bool:
    """Whether it makes a generator of its own with no seed, which we would not see it draw from."""
    for code in _reached(node).codes:
        for step, following in pairwise(instructions(code)):
            is_call = following.opname.startswith(("CALL", "PRECALL", "PUSH_NULL"))
            if step.argval in ("default_rng", "RandomState", "Random") and is_call:
                return True
            if step.argval in ("SystemRandom", "urandom", "secrets"):
                return True
    return False
