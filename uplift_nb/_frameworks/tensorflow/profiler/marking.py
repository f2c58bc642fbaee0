"""Marks each layer's ops while a step runs. The user's own traces are left as they are."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction

from uplift_nb._core.capture import LOSS, METRICS, OPTIMIZER, Layer
from uplift_nb._frameworks import keras_versions
from uplift_nb._frameworks.tensorflow.profiler import layer_facts, names
from uplift_nb._recorder.patching import Function, Patches

Trace = tf.profiler.experimental.Trace


class Marks:
    """A graph's ops get the mark in their names. Eager ops have none, and get an event around."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._patches = Patches()
        self._thread: int | None = None  # that is in a step
        self._local = threading.local()
        self._indices: dict[tuple[int | None, int], int] = {}
        self._kept: list[Any] = []  # the layers themselves, so that their ids stay theirs
        self._owners: dict[int, int] = {}  # of variables
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._optimizers: set[type] = set()
        self._calls: Counter[int] = Counter()
        # Eager tensors are numbered as they are made: from which number on each scope was open.
        self._first_ids, self._scopes = [0], [""]

    @property
    def traces(self) -> int:
        copies = {id(copy): copy for _, copy in self._copies.values()}
        return sum(copy.experimental_get_tracing_count() for copy in copies.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._patches as patches:
            patches.wrap(TfFunction, "__call__", self._on_a_copy)
            patches.wrap(tf.GradientTape, "gradient", self._differentiating)
            for keras in keras_versions.find_loaded():
                patches.wrap(keras.layers.Layer, "__call__", self._calling_layer)
                patches.wrap(keras.losses.Loss, "__call__", self._marking(LOSS))
                patches.wrap(keras.Model, "compute_metrics", self._marking(METRICS))
                is_keras_3 = hasattr(keras, "ops")
                update = "apply" if is_keras_3 else "apply_gradients"
                patches.wrap(keras.optimizers.Optimizer, update, self._applying)
                if is_keras_3:
                    patches.wrap(keras.optimizers.LossScaleOptimizer, update, self._applying)
            try:
                pywrap_tfe.TFE_Py_RegisterGradientFunction(self._gradient)
                yield
            finally:
                pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Layers that the input pipeline calls are none of the step's."""
        self._calls.clear()
        try:
            self._thread = threading.get_ident()
            yield
        finally:
            self._thread = None

    def _is_on(self) -> bool:
        if self._thread is None:
            return False
        is_replica = type(threading.current_thread()).__name__ == "_MirroredReplicaThread"
        return is_replica or threading.get_ident() == self._thread

    @contextmanager
    def _marked(self, owner: int | str) -> Iterator[None]:
        label = self.layers[owner].name if isinstance(owner, int) else owner.strip("()")
        try:
            with tf.name_scope(names.mark(owner)):
                scope = self._note_scope()
                with Trace(f"{scope}/{label}") if tf.executing_eagerly() else nullcontext():
                    yield
        finally:
            self._note_scope()

    def _note_scope(self) -> str:
        scope: str = tf.get_current_name_scope()
        if tf.executing_eagerly():
            self._first_ids.append(pywrap_tfe.TFE_Py_UID())
            self._scopes.append(scope)
        return scope

    def _on_a_copy(self, call: Function) -> Function:
        def wrapper(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A function from a SavedModel is of a subclass, and has no Python to trace again.
            if self._is_on() and type(function) is TfFunction:
                if id(function) not in self._copies:
                    copy = function._clone(None)
                    self._copies |= {id(function): (function, copy), id(copy): (copy, copy)}
                function = self._copies[id(function)][1]
            return call(function, *args, **kwargs)

        return wrapper

    def _calling_layer(self, call: Function) -> Function:
        def wrapper(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            parent, calls = around = getattr(self._local, "around", (None, self._calls))
            if not self._is_on() or (
                parent is not None and layer_facts.is_part_of(layer, self._kept[parent])
            ):
                return call(layer, *args, **kwargs)
            index = self._index(layer, parent, (args, kwargs))
            calls[index] += 1
            if calls[index] > self.layers[index].calls:
                self.layers[index] = replace(self.layers[index], calls=calls[index])
            try:
                self._local.around = index, Counter()
                with self._marked(index):
                    return call(layer, *args, **kwargs)
            finally:
                self._local.around = around

        return wrapper

    def _index(self, layer: Any, parent: int | None, inputs: Any) -> int:
        key = parent, id(layer)
        if key not in self._indices:
            index = self._indices[key] = len(self.layers)
            self.layers.append(layer_facts.described(layer, parent, inputs))
            self._kept.append(layer)
            # Inner layers come later, and take theirs over.
            self._owners |= dict.fromkeys(map(id, layer_facts.variables_of(layer)), index)
        return self._indices[key]

    def _marking(self, owner: str) -> Function:
        def make_wrapper(call: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if not self._is_on():
                    return call(*args, **kwargs)
                with self._marked(owner):
                    return call(*args, **kwargs)

            return wrapper

        return make_wrapper

    def _applying(self, apply: Function) -> Function:
        marked = self._marking(OPTIMIZER)(apply)

        def wrapper(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_on() and type(optimizer) not in self._optimizers:
                self._optimizers.add(type(optimizer))
                self._patches.wrap(type(optimizer), "update_step", self._updating)
            return marked(optimizer, *args, **kwargs)

        return wrapper

    def _updating(self, update: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            owner = self._owners.get(id(args[2] if len(args) > 2 else kwargs.get("variable")))
            if owner is None or not self._is_on():
                return update(*args, **kwargs)
            with self._marked(OPTIMIZER), self._marked(owner):
                return update(*args, **kwargs)

        return wrapper

    def _differentiating(self, gradient: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._is_on():
                return gradient(*args, **kwargs)
            with tf.name_scope(names.BACKWARD), Trace(names.BACKWARD):
                return gradient(*args, **kwargs)

        return wrapper

    def _gradient(self, *args: Any) -> Any:
        """Of one op. An eager tape does not keep its scope, but those tensors that it needs."""
        if not (self._is_on() and tf.executing_eagerly()):
            return backprop._gradient_function(*args)
        inputs, outputs = ([getattr(t, "_id", -2) for t in part or ()] for part in args[3:5])
        made = max([*outputs, *(number + 1 for number in inputs), 0])
        with Trace(f"{names.BACKWARD}/{self._scopes[bisect_right(self._first_ids, made) - 1]}"):
            return backprop._gradient_function(*args)
