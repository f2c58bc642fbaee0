"""A generator takes each batch from tf.data, and shifts its rows one by one."""

import _jax_parts as parts
import numpy as np
import tensorflow as tf

CAUSE = "input"
STAGE = None
FUNCTION = "shifted"
LINE = "np.pad"


def shifted(data, fixed):
    for x, y in data.as_numpy_iterator():
        if fixed:
            yield np.pad(x, ((0, 0), (1, 0)))[:, :-1], y
        else:
            yield np.stack([np.pad(row, (1, 0))[:-1] for row in x]), y


def build(workdir, fixed=False):
    data = tf.data.Dataset.from_tensor_slices(parts.table(512 * 200)).batch(512).prefetch(2)
    return parts.fitter(parts.jitted(0.004), lambda: shifted(data, fixed))
