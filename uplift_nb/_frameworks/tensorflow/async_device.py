"""Ways to learn when TensorFlow has finished work that it only queued."""

from time import perf_counter, time
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, executor

from uplift_nb._recorder.probes import AsyncDevice, Wait


def own_executor() -> Any:
    """A scope in which our ops neither queue behind the user's nor pass their errors to them."""
    return context.executor_scope(executor.new_executor(False))


class AsyncExecutor:
    """After `set_synchronous_execution(False)`, ops run in order on a thread of TensorFlow's."""

    marks_in_order = True

    def mark(self) -> Wait:
        try:
            with tf.device("CPU:0"):
                stamp = tf.raw_ops.Timestamp()
        except tf.errors.OpError:
            return lambda: None  # the step failed; the user's next op raises that too

        def wait() -> float | None:
            try:
                finished = float(stamp)
            except tf.errors.OpError:
                return None
            return finished - time() + perf_counter()

        return wait


class Streams:
    """A GPU or TPU runs kernels after the call that launched them has returned."""

    marks_in_order = False

    def __init__(self, devices: list[str], *, is_cuda: bool) -> None:
        self._devices = devices
        self._is_cuda = is_cuda

    def mark(self) -> Wait:
        return self._wait

    def _wait(self) -> float | None:
        with own_executor():
            for device in self._devices:
                with tf.device(device):
                    if self._is_cuda:
                        # `SyncDevice` would spin on a core. This op queues a tiny kernel behind the
                        # others, and sleeps until TensorFlow's event manager reports its end.
                        tf.raw_ops.CheckNumerics(tensor=0.0, message="")
                    elif ":GPU:" in device and tf.test.is_built_with_rocm():
                        tf.raw_ops.SyncDevice()
                    else:
                        # On a TPU or a plug-in device, `SyncDevice` does nothing. Reading a result
                        # waits for all that was queued before it.
                        tf.raw_ops.ZerosLike(x=0.0).numpy()
        return perf_counter()


def find() -> AsyncDevice | None:
    if not context.context()._initialized:
        return None  # listing devices would fix their settings before the user has made them
    accelerators = [
        device.name
        for device in tf.config.list_logical_devices()
        if device.device_type in ("GPU", "TPU")
    ]
    if context.is_async():
        return AsyncExecutor()
    is_cuda = tf.test.is_built_with_cuda() and all(":GPU:" in name for name in accelerators)
    return Streams(accelerators, is_cuda=is_cuda) if accelerators else None
