"""A loop shows its loss in a progress bar, and validates briefly."""

import _parts
import keras
import tensorflow as tf

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model = _parts.regressor(0.015)
    step, data, held_out = _parts.tape_step(model), _parts.batches(50), _parts.batches(5)
    error = tf.function(lambda x, y: tf.reduce_mean(tf.square(model(x) - y)))

    def train():
        for _ in range(3):
            bar = keras.utils.Progbar(50)
            for x, y in data:
                step(x, y)
                bar.add(1)
            print(sum(float(error(x, y)) for x, y in held_out))

    return train
