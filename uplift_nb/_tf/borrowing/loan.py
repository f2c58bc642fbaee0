"""Borrows the user's model and data, and returns them as they were."""

import gc
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import random_seed

from uplift_nb._core.errors import UpliftError
from uplift_nb._tf.borrowing import randomness, variables
from uplift_nb._tf.borrowing.python_state import PythonState
from uplift_nb._tf.borrowing.reach import Reach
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
_BUILT = "This was the step's first use, so it has now made its variables, at their first values."


class Loan:
    """Enter it before anything of the user's runs. `notes` then names what stays changed."""

    def __init__(self, step: Reach, data: Reach, *, is_users_step: bool, was_passed: bool) -> None:
        """`is_users_step` is false for `fit`, whose random ops are traced anew for us."""
        self.notes: list[str] = []
        self._is_users_step = is_users_step
        self._thread = threading.get_ident()
        self._checked: set[Any] = set()
        kinds = _subclasses(variables.KIND, *randomness.KINDS)
        found = [value for value in gc.get_objects() if type(value) in kinds]
        self._variables = variables.Variables(found)
        self.step_state = PythonState(step, keeps_appended=was_passed)
        self._data_state = PythonState(data, keeps_appended=True)
        self.generators = randomness.Generators([*found, *(v for _, v in (*step, *data))])
        self.undo = ExitStack()  # for whatever else is changed

    def __enter__(self) -> "Loan":
        patches = self.undo.enter_context(Patches())
        patches.wrap(variables.KIND, "__init__", self._noting)
        patches.wrap(ConcreteFunction, "_call_flat", self._checking)
        patches.wrap(random_seed, "get_seed", self._seeding)
        return self

    def __exit__(self, *_: object) -> None:
        with _uninterrupted(), ExitStack() as rest:
            rest.callback(self.generators.restore)
            rest.callback(self._restore_python)
            rest.callback(self._variables.restore)
            self.undo.close()

    def _restore_python(self) -> None:
        notes = self._data_state.restore()
        if self._variables.made:
            notes.append(_BUILT)
        # A step that builds itself on first use must go on knowing that it has.
        if not (self._variables.made and self._is_users_step):
            notes += self.step_state.restore()
        self.notes += dict.fromkeys(notes)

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
                self.notes += [] if _OP_STATE in self.notes else [_OP_STATE]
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
        if effects.random and self._is_users_step and is_step and _OP_STATE not in self.notes:
            self.notes.append(_OP_STATE)
        kinds = {kind for kind, _, _ in nodes_in(concrete.graph)}
        if _SUMMARIES not in self.notes and any(k.startswith("Write") for k in kinds):
            self.notes.append(_SUMMARIES)


def _subclasses(*kinds: type) -> set[type]:
    return {*kinds, *(sub for kind in kinds for sub in _subclasses(*kind.__subclasses__()))}


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """An interrupt waits until the block is over: half a model would be worse than none."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if received:
        signal.raise_signal(signal.SIGINT)
