"""Only the validation pipeline reads its files one after another."""

import time

import _parts
import tensorflow as tf

CAUSE = "validation"
STAGE = "map"
FUNCTION = "read_scan"
LINE = "sleep"


def read_scan(x):
    time.sleep(0.05)
    return x


def build(workdir, fixed=False):
    def load(x, y):
        return tf.ensure_shape(tf.numpy_function(read_scan, [x], tf.float32), x.shape), y

    held_out = _parts.batches(15).map(load)
    held_out = held_out.cache() if fixed else held_out
    model = _parts.regressor(0.01)
    return _parts.fitter(model, _parts.batches(40), validation_data=held_out, epochs=6)
