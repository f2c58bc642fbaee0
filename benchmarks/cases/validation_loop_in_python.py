"""A loop trains under `tf.function`, and validates op by op."""

import _parts
import keras
import tensorflow as tf

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model = _parts.regressor(0, *(keras.layers.Dense(16) for _ in range(12)))
    step, data, held_out = _parts.tape_step(model), _parts.batches(40, 512), _parts.batches(60, 512)

    def error(x, y):
        return tf.reduce_mean(tf.square(model(x) - y))

    error = tf.function(error) if fixed else error

    def train():
        for _ in range(4):
            for x, y in data:
                step(x, y)
            for x, y in held_out:
                error(x, y)

    return train
