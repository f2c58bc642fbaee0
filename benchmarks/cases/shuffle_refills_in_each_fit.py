"""Each `fit` of a loop first waits for a shuffle buffer that lies behind a slow map."""

import _parts
import tensorflow as tf

CAUSE = "input"
STAGE = "shuffle"
FUNCTION = None
LINE = "shuffle"


def prepare(x, y):
    return x + 0 * tf.reduce_sum(tf.linalg.inv(tf.eye(90) + x[0])), y


def build(workdir, fixed=False):
    rows = tf.data.Dataset.from_tensor_slices(_parts.table(3200))
    rows = rows.shuffle(3200).map(prepare) if fixed else rows.map(prepare).shuffle(3200)
    fit = _parts.fitter(_parts.regressor(0.007), rows.batch(32).prefetch(2))
    return lambda: [fit() for _ in range(6)]
