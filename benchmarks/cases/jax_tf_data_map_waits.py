"""tf.data feeds a JAX step, and maps a slow Python function in one thread."""

import time

import _jax_parts as parts
import tensorflow as tf

CAUSE = "input"
STAGE = "map"
FUNCTION = "decode"
LINE = "time.sleep"


def decode(x):
    time.sleep(0.002)  # the drive
    return x


def build(workdir, fixed=False):
    data = tf.data.Dataset.from_tensor_slices(parts.table(640))
    threads = {"num_parallel_calls": 16, "use_unbounded_threadpool": True} if fixed else {}
    data = data.map(lambda x, y: (tf.numpy_function(decode, [x], tf.float32), y), **threads)
    data = data.batch(16).prefetch(2)

    def batches():
        for _ in range(2):
            yield from data.as_numpy_iterator()

    return parts.fitter(parts.jitted(0.008), batches)
