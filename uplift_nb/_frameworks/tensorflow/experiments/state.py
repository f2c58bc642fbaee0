"""Puts TensorFlow's variables, traces and seeds back, and blocks its ways to write."""

import random
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction
from tensorflow.python.framework import random_seed
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.ops import script_ops

from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.side_effects import SideEffectGuard
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._frameworks.tensorflow.experiments import variables
from uplift_nb._frameworks.tensorflow.graph_facts import nodes_in
from uplift_nb._frameworks.tensorflow.tfdata.effects import graph_effects, lasting_effect
from uplift_nb._recorder.patching import Function, Patches

_NOT_OPS = ("tensorflow.python.data", "uplift_nb")
_OTHER_SEEDS = 1_000_003
_FILE_WRITERS = "WritableFile DeleteFile DeleteRecursively RenameFile CopyFile"


class TensorFlowState(FrameworkState):
    def __init__(self, heap: Heap) -> None:
        self._thread = threading.get_ident()
        self._variables = variables.Variables(heap.instances_of(variables.KIND))
        self._stand_ins: dict[Any, Any] = {}
        self._undo = ExitStack()

    def watch(self, patches: Patches, guard: SideEffectGuard) -> None:
        self._guard = guard
        # A seeded op counts how often it has run with its seed, and that count cannot be set. So
        # eager ops get other seeds meanwhile, and graphs that have such an op run as copies.
        if (seeds := getattr(context.context(), "_rng", None)) is not None:
            self._undo.callback(setattr, context.context(), "_rng", seeds)
            context.context()._rng = random.Random()
        self._undo.enter_context(tf.summary.record_if(False))
        patches.wrap(random_seed, "get_seed", _with_other_seed)
        patches.wrap(ConcreteFunction, "_call_flat", self._through_stand_in)
        patches.wrap(variables.KIND, "__init__", self._noting_variable)
        patches.wrap(TfFunction, "_initialize", self._noting_first_call)
        patches.wrap(script_ops.FuncRegistry, "__call__", _with_copies)
        patches.wrap(FunctionCache, "add", self._noting_trace)
        patches.wrap(pywrap_tfe, "TFE_Py_FastPathExecute", self._guarding_op(1))
        patches.wrap(pywrap_tfe, "TFE_Py_Execute", self._guarding_op(2))
        guard.block(patches, _pywrap_file_io, _FILE_WRITERS, "changes a file")
        guard.block(patches, tf.io.TFRecordWriter, "__init__", "writes a file")
        guard.block(patches, context, "set_global_seed", "sets TensorFlow's global seed")
        folders = "CreateDir RecursivelyCreateDir"
        guard.block(patches, _pywrap_file_io, folders, "makes a folder", _is_absent)

    def restore(self) -> None:
        try:
            self._undo.close()
        finally:
            self._variables.restore()

    def _noting_variable(self, initialise: Function) -> Function:
        def wrapper(variable: Any, *args: Any, **kwargs: Any) -> None:
            initialise(variable, *args, **kwargs)
            if threading.get_ident() == self._thread:
                self._variables.add(variable)

        return wrapper

    def _noting_first_call(self, initialise: Function) -> Function:
        """Only a function's first call may make variables, and the user's is still to come."""

        def wrapper(function: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread:
                self._undo.callback(vars(function).update, dict(vars(function)))
            return initialise(function, *args, **kwargs)

        return wrapper

    def _noting_trace(self, add: Function) -> Function:
        """A trace holds the Python values of its time, and variables that will be gone."""

        def wrapper(cache: Any, concrete: Any, *args: Any, **kwargs: Any) -> None:
            add(cache, concrete, *args, **kwargs)
            if threading.get_ident() == self._thread:
                self._undo.callback(cache.delete, concrete.function_type, *args, **kwargs)

        return wrapper

    def _through_stand_in(self, call: Function) -> Function:
        def wrapper(concrete: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread and tf.executing_eagerly():
                self._variables.catch_up()
                if concrete not in self._stand_ins:
                    self._stand_ins[concrete] = self._stand_in(concrete)
                concrete = self._stand_ins[concrete]
            return call(concrete, *args, **kwargs)

        return wrapper

    def _stand_in(self, concrete: Any) -> Any:
        graph, effects = concrete.graph, graph_effects(concrete.graph)
        if effects.lasting:
            what = next(filter(None, (lasting_effect(kind) for kind, _, _ in nodes_in(graph))))
            self._guard.refuse(f"{what} in `{graph.name}`")
        if not effects.seeded:
            return concrete
        return ConcreteFunction.from_func_graph(graph, concrete.function_type, concrete._attrs)

    def _guarding_op(self, position: int) -> Callable[[Function], Function]:
        """`position` is that of the op's type among the arguments."""

        def make_wrapper(execute: Function) -> Function:
            def wrapper(*args: Any) -> Any:
                if what := lasting_effect(args[position]):
                    self._guard.check(what)
                return execute(*args)

            return wrapper

        return make_wrapper


def _with_other_seed(get_seed: Function) -> Function:
    def wrapper(op_seed: Any) -> Any:
        is_for_op = not sys._getframe(1).f_globals["__name__"].startswith(_NOT_OPS)
        is_counted = isinstance(op_seed, int) and is_for_op and tf.executing_eagerly()
        return get_seed(op_seed + _OTHER_SEEDS if is_counted else op_seed)

    return wrapper


def _with_copies(call: Function) -> Function:
    """A `tf.numpy_function` that changes its argument would change the user's source or cache."""

    def wrapper(registry: Any, token: Any, device: Any, args: Any) -> Any:
        copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
        return call(registry, token, device, copies)

    return wrapper


def _is_absent(folder: Any) -> bool:
    return not tf.io.gfile.isdir(folder)
