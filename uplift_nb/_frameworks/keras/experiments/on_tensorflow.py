"""Keras on TensorFlow."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from uplift_nb._experiments.batches import FirstBatches
from uplift_nb._experiments.borrowing.reachable import find_reachable
from uplift_nb._frameworks.keras.experiments.backend import FIRST_BATCHES, KerasBackend
from uplift_nb._frameworks.tensorflow.experiments.backend import (
    TensorFlowBackend,
    explaining_read_errors,
    first_of,
    running_eagerly,
)
from uplift_nb._frameworks.tensorflow.tfdata.effects import graph_effects
from uplift_nb._frameworks.tensorflow.tfdata.elements import sample


class OnTensorFlow(TensorFlowBackend, KerasBackend):
    def own_function(self, model: Any) -> Any:
        """One that was traced under a TensorBoard callback writes to its log."""
        traced = [v for _, v in find_reachable([model.train_function]) if isinstance(v, Function)]
        graphs = [c.graph for function in traced for c in function._function_cache.values()]
        is_safe = graphs and not any(graph_effects(graph).lasting for graph in graphs)
        return model.train_function if is_safe else None

    def forces_eager(self, model: Any) -> bool:
        return bool(tf.config.functions_run_eagerly())

    def allowing_graphs(self) -> AbstractContextManager[object]:
        return running_eagerly(False)

    def batches_of(self, adapter: Any) -> Iterable[Any]:
        dataset: Iterable[Any] = adapter.get_tf_dataset()
        return dataset

    def first_batches(self, adapter: Any) -> FirstBatches:
        with explaining_read_errors():
            return first_of(sample(adapter.get_tf_dataset(), FIRST_BATCHES, 0.3))
