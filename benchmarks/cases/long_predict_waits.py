"""A long `predict`, with no training, waits for its files."""

import time

import _parts
import tensorflow as tf

CAUSE = "input"
STAGE = "map"
FUNCTION = "read_scan"


def read_scan(x):
    time.sleep(0.02)
    return x


def build(workdir, fixed=False):
    def load(x, y):
        return tf.ensure_shape(tf.numpy_function(read_scan, [x], tf.float32), x.shape)

    data = _parts.batches(500).map(lambda x, y: x) if fixed else _parts.batches(500).map(load, 1)
    model = _parts.regressor(0.009)
    return lambda: model.predict(data.prefetch(2), verbose=0)
