"""Gives every Keras variable on JAX the array that it had.

JAX's adapter gives those arrays their memory back. A variable that is made meanwhile, as an
optimizer is built, is copied here before a step takes its memory over.
"""

from typing import Any

import jax
import keras
from keras.src.backend.common.variables import Variable

from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.side_effects import SideEffectGuard
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._recorder.patching import Function, Patches


class JaxState(FrameworkState):
    def __init__(self, heap: Heap) -> None:
        variables = heap.instances_of(Variable)
        self._saved = {id(v): (v, v._value) for v in variables if v._value is not None}

    def watch(self, patches: Patches, guard: SideEffectGuard) -> None:
        def saving(take_state: Function) -> Function:
            def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
                optimizer = getattr(model, "optimizer", None)
                own = getattr(optimizer, "variables", ())
                for variable in (*model.variables, *own, *model.metrics_variables):
                    self._copy(variable)
                return take_state(model, *args, **kwargs)

            return wrapper

        patches.wrap(keras.Model, "_get_jax_state", saving)

    def restore(self) -> None:
        for variable, value in self._saved.values():
            variable._value = value

    def _copy(self, variable: Any) -> None:
        if id(variable) not in self._saved:
            self._saved[id(variable)] = (variable, jax.numpy.copy(variable.value))
