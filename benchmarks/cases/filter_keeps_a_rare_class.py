"""A filter reads a whole table, row by row, for the few rows that it keeps."""

import _parts
import tensorflow as tf

CAUSE = "input"
STAGE = "filter"
FUNCTION = "is_rare"


def is_rare(x, y):
    return y[..., 0] < 0.02


def build(workdir, fixed=False):
    x, y = _parts.table(200_000)
    if fixed:
        data = tf.data.Dataset.from_tensor_slices((x[is_rare(x, y)], y[is_rare(x, y)]))
    else:
        data = tf.data.Dataset.from_tensor_slices((x, y)).filter(is_rare)
    return _parts.fitter(_parts.regressor(0.004), data.batch(32).prefetch(2))
