"""Puts TensorFlow's variables and seeds back, and names or refuses what cannot be."""

import random
import sys
import threading
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import random_seed

from uplift_nb._core.errors import UpliftError
from uplift_nb._tf.borrowing import variables
from uplift_nb._tf.graph_facts import nodes_in
from uplift_nb._tf.patching import Function, Patches
from uplift_nb._tf.pipeline.effects import graph_effects

_OP_STATE = (
    "The step draws from `tf.random`, whose state cannot be put back, so its later random numbers "
    "differ from those without this experiment. A `keras.random.SeedGenerator` or a "
    "`tf.random.Generator` can be put back."
)
_NOT_OPS = ("tensorflow.python.data", "uplift_nb")
_SUMMARIES = "The step writes `tf.summary` events, and those of this experiment stay in its log."


class TensorFlowState:
    KIND = variables.KIND

    def __init__(self, candidates: Iterable[Any], *, is_users_step: bool) -> None:
        self.notes: list[str] = []
        self._is_users_step = is_users_step
        self._thread = threading.get_ident()
        self._checked: set[Any] = set()
        self._variables = variables.Variables(candidates)
        self._op_seeds = getattr(context.context(), "_rng", None)

    @property
    def made(self) -> int:
        return self._variables.made

    def watch(self, patches: Patches) -> None:
        # With a global seed, eager ops draw their own seeds from this. An op remembers how often
        # it has run with each seed, so we must not use the seeds that the user's ops will get.
        if self._op_seeds is not None:
            context.context()._rng = random.Random()
        patches.wrap(variables.KIND, "__init__", self._noting)
        patches.wrap(ConcreteFunction, "_call_flat", self._checking)
        patches.wrap(random_seed, "get_seed", self._seeding)

    def restore(self) -> None:
        if self._op_seeds is not None:
            context.context()._rng = self._op_seeds
        self._variables.restore()

    def _noting(self, initialise: Function) -> Function:
        def wrapper(variable: Any, *args: Any, **kwargs: Any) -> None:
            initialise(variable, *args, **kwargs)
            if threading.get_ident() == self._thread:
                self._variables.add(variable)

        return wrapper

    def _checking(self, call: Function) -> Function:
        def wrapper(concrete: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread and tf.executing_eagerly():
                self._variables.catch_up()
                if concrete not in self._checked:
                    self._check(concrete)
                    self._checked.add(concrete)
            return call(concrete, *args, **kwargs)

        return wrapper

    def _seeding(self, get_seed: Function) -> Function:
        """An eager op with a seed of its own counts its calls."""

        def wrapper(op_seed: Any) -> Any:
            is_for_op = not sys._getframe(1).f_globals["__name__"].startswith(_NOT_OPS)
            if op_seed is not None and is_for_op and tf.executing_eagerly():
                self.notes.append(_OP_STATE)
            return get_seed(op_seed)

        return wrapper

    def _check(self, concrete: Any) -> None:
        effects = graph_effects(concrete.graph)
        if effects.lasting:
            raise UpliftError(
                "The step writes to a lookup table, a queue or a file, which could not be put "
                "back. Pass a step that only trains."
            )
        # A function that only gives new variables their first values has no inputs.
        is_step = len(concrete.inputs) > len(concrete.captured_inputs)
        if effects.random and self._is_users_step and is_step:
            self.notes.append(_OP_STATE)
        if any(kind.startswith("Write") for kind, _, _ in nodes_in(concrete.graph)):
            self.notes.append(_SUMMARIES)
