"""XLA compiles once for each of six sequence lengths, early in the run."""

import _parts
import keras
import tensorflow as tf

CAUSE = "retracing"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    def sequences():
        for step in range(240):
            yield _parts.table(32, 24 if fixed else 4 + 4 * (step % 6), 8)

    spec = tf.TensorSpec((32, None, 8)), tf.TensorSpec((32, 1))
    data = tf.data.Dataset.from_generator(sequences, output_signature=spec).prefetch(4)
    front = keras.layers.Conv1D(32, 3), keras.layers.GlobalMaxPooling1D()
    return _parts.fitter(_parts.regressor(0, *front, shape=(None, 8), jit_compile=True), data)
