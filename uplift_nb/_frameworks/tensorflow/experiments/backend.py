"""Runs an experiment's steps, and reads its first batches, on TensorFlow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.batches import Batches, FirstBatches
from uplift_nb._experiments.errors import describe_error
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.tensorflow import async_device
from uplift_nb._frameworks.tensorflow.tfdata.elements import ElementSample, examples_in, in_memory


class TensorFlowBackend(Backend):
    name = "TensorFlow"

    def device_wait(self) -> Callable[[Any], object] | None:
        device = async_device.find()
        if isinstance(device, async_device.Streams):
            return lambda _: device.mark()()
        return (lambda _: tf.test.experimental.sync_devices()) if device else None

    def has_accelerator(self) -> bool:
        return bool(_gpus())

    def reset_device_peak(self) -> None:
        with suppress(ValueError):  # not every allocator keeps count
            for device in _gpus():
                tf.config.experimental.reset_memory_stats(device)

    def device_peak_bytes(self) -> float | None:
        with suppress(ValueError):
            return float(max(tf.config.experimental.get_memory_info(d)["peak"] for d in _gpus()))
        return None


def _gpus() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("GPU")]


@contextmanager
def running_eagerly(is_eager: bool) -> Iterator[None]:
    """For all of the user's `tf.function`s."""
    before = tf.config.functions_run_eagerly()
    try:
        tf.config.run_functions_eagerly(is_eager)
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextmanager
def explaining_read_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise UpliftError(f"The dataset fails when it is read: {describe_error(error)}") from error


def first_of(batches: ElementSample) -> FirstBatches:
    sizes = [examples_in(batch) or 1 for batch in batches.elements]
    whole = len(sizes) - (batches.is_all and len(sizes) > 1)  # the last of all may be short

    def repeated() -> Batches:
        dataset = in_memory(batches.elements[:whole], batches.spec).repeat()
        return Batches(lambda: dataset, sum(sizes[:whole]) / whole)

    return FirstBatches(sizes, batches.mean_bytes, repeated)
