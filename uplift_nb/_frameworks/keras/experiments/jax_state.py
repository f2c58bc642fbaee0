"""Saves every Keras variable on JAX, and puts it back.

An array never changes, so keeping it is enough, until a step is given it: a step takes its
state's memory over. Those are copied to the host first.
"""

from typing import Any, NamedTuple

import jax
import keras
import numpy as np
from keras.src.backend.common.variables import Variable

from uplift_nb._experiments.borrowing.side_effects import SideEffectGuard
from uplift_nb._experiments.borrowing.snapshot import FrameworkState, instances_of
from uplift_nb._recorder.patching import Function, Patches


class _Copy(NamedTuple):
    values: Any
    sharding: Any  # None if JAX was free to place it


class JaxState(FrameworkState):
    def __init__(self, everything: list[Any]) -> None:
        variables = instances_of(everything, Variable)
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
            is_copy = isinstance(value, _Copy)
            variable._value = jax.device_put(*value).copy() if is_copy else value

    def _copy(self, variable: Any) -> None:
        if id(variable) not in self._saved:
            self._saved[id(variable)] = (variable, variable.value)
        value = self._saved[id(variable)][1]
        if isinstance(value, jax.Array):
            sharding = value.sharding if value.committed else None
            self._saved[id(variable)] = (variable, _Copy(np.array(value), sharding))
