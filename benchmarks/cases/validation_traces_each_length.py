"""A loop's validation step is traced anew for each length of its batches."""

import _parts
import keras
import tensorflow as tf

CAUSE = "retracing"
STAGE = None
FUNCTION = "error"


def build(workdir, fixed=False):
    model = _parts.regressor(0.004, *(keras.layers.Dense(16) for _ in range(6)))
    step, data = _parts.tape_step(model), _parts.batches(40)
    sizes = iter(range(8, 400))

    @tf.function(reduce_retracing=fixed)
    def error(x, y):
        return tf.reduce_mean(tf.square(model(x) - y))

    def train():
        for _ in range(4):
            for x, y in data:
                step(x, y)
            for _ in range(12):
                error(*_parts.table(next(sizes)))

    return train
