"""Saves every TensorFlow variable of the process, so that none has to be known by name.

That costs little on the CPU: a variable shares its memory with the saved value until it changes.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

KIND = resource_variable_ops.BaseResourceVariable


class Variables:
    def __init__(self, candidates: Iterable[Any]) -> None:
        self._saved: list[tuple[Any, Any]] = []
        self._waiting: list[Any] = []  # made while tracing, and without a value so far
        for candidate in candidates:
            if self._is_variable(candidate):
                self._save(candidate)

    def add(self, variable: Any) -> None:
        """A new one gets its first value back, in case that it outlives the experiment."""
        if self._is_variable(variable) and not (tf.executing_eagerly() and self._save(variable)):
            self._waiting.append(variable)

    def catch_up(self) -> None:
        """Call before anything runs that may change a new variable."""
        if self._waiting:
            self._waiting = [variable for variable in self._waiting if not self._save(variable)]

    def restore(self) -> None:
        with suppress(tf.errors.OpError):
            if self._saved:  # beside JAX, TensorFlow may never have started its devices
                tf.test.experimental.sync_devices()
        for variable, value in self._saved:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    @staticmethod
    def _is_variable(value: Any) -> bool:
        # What `assign` returns is a second face of the same variable.
        return issubclass(type(value), KIND) and type(value).__name__ != "_UnreadVariable"

    def _save(self, variable: Any) -> bool:
        handle = getattr(variable, "_handle", None)
        if not hasattr(handle, "numpy") or not tf.raw_ops.VarIsInitializedOp(resource=handle):
            return False
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
        with tf.device("CPU:0"):  # a copy on an accelerator would take the memory that arms need
            self._saved.append((variable, tf.identity(value)))
        return True
