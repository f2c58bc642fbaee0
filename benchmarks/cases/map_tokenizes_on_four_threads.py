"""A `numpy_function` counts words in Python, on four threads."""

import _parts
import numpy as np
import tensorflow as tf

CAUSE = "input"
STAGE = None
FUNCTION = "encode"
LINE = "split"


def encode(text):
    lengths = [len(word.strip(b".,")) for word in text.lower().split()]
    row = np.sort(np.resize(np.array(lengths[:16], "f4"), 600))
    return row[:16]


def build(workdir, fixed=False):
    def prepare(text):
        return tf.ensure_shape(tf.numpy_function(encode, [text], "float32"), [16]), [1.0]

    data = tf.data.Dataset.from_tensors("Some words " * (8 if fixed else 1500)).repeat(32 * 200)
    data = data.map(prepare, num_parallel_calls=4).batch(32).prefetch(2)
    return _parts.fitter(_parts.regressor(0.002), data)
