"""A layer takes the batch apart in Python, so its graph has a copy for each example."""

import _parts
import keras
import tensorflow as tf

CAUSE = "compute"
STAGE = None
FUNCTION = "Standardise"


class Standardise(keras.layers.Layer):
    def __init__(self, whole_batch):
        super().__init__()
        self.whole_batch = whole_batch

    def call(self, x):
        def scale(rows):
            mean, variance = tf.nn.moments(rows, [-1], keepdims=True)
            return (rows - mean) * tf.math.rsqrt(variance + 1e-6)

        return scale(x) if self.whole_batch else tf.stack([scale(row) for row in tf.unstack(x)])

    def compute_output_shape(self, shape):
        return shape


def build(workdir, fixed=False):
    data = tf.data.Dataset.from_tensor_slices(_parts.table(256 * 100)).batch(256, True)
    return _parts.fitter(_parts.regressor(0, Standardise(fixed)), data, epochs=5)
