"""A line from debugging makes every `tf.function` run eagerly."""

import _parts
import keras
import tensorflow as tf

CAUSE = "eager"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    tf.config.run_functions_eagerly(not fixed)
    step = _parts.tape_step(_parts.regressor(0, *(keras.layers.Dense(16) for _ in range(6))))
    data = _parts.batches(120, 256)

    def train():
        for x, y in data:
            step(x, y)

    return train
