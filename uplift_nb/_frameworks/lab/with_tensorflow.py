"""The `Backend` for TensorFlow."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from uplift_nb._experiments.borrowing.reach import reach
from uplift_nb._frameworks.lab.first_batches import FirstBatches
from uplift_nb._frameworks.tensorflow import async_device
from uplift_nb._frameworks.tensorflow.tfdata.effects import graph_effects
from uplift_nb._frameworks.tensorflow.tfdata.elements import Sample, examples_in, in_memory, sample


def waiting() -> Callable[[Any], object] | None:
    return (lambda _: tf.test.experimental.sync_devices()) if async_device.find() else None


def own_function(model: Any) -> Any:
    """One that was traced under a TensorBoard callback writes to its log."""
    traced = [v for _, v in reach([model.train_function]) if isinstance(v, Function)]
    graphs = [c.graph for function in traced for c in function._function_cache.values()]
    is_safe = graphs and not any(graph_effects(graph).lasting for graph in graphs)
    return model.train_function if is_safe else None


def new_function(model: Any) -> Any:
    model.make_train_function(force=True)
    return model.train_function


def _gpus() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("GPU")]


def has_accelerator() -> bool:
    return bool(_gpus())


def reset_device_peak() -> None:
    with suppress(ValueError):  # not every allocator keeps count
        for device in _gpus():
            tf.config.experimental.reset_memory_stats(device)


def device_peak_bytes() -> float | None:
    with suppress(ValueError):
        return float(max(tf.config.experimental.get_memory_info(d)["peak"] for d in _gpus()))
    return None


def batches_of(adapter: Any) -> Iterable[Any]:
    dataset: Iterable[Any] = adapter.get_tf_dataset()
    return dataset


def first_batches(adapter: Any) -> FirstBatches:
    return first_of(sample(adapter.get_tf_dataset(), 4, 0.3))


def first_of(batches: Sample) -> FirstBatches:
    sizes = [examples_in(batch) or 1 for batch in batches.elements]
    whole = len(sizes) - (batches.is_all and len(sizes) > 1)  # the last of all may be short

    def repeated() -> tuple[Any, float]:
        return in_memory(batches.elements[:whole], batches.spec).repeat(), sum(
            sizes[:whole]
        ) / whole

    return FirstBatches(sizes, batches.mean_bytes, repeated)
