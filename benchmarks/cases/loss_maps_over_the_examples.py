"""A loss that was written for one example is applied with `tf.map_fn`."""

import _parts
import tensorflow as tf

CAUSE = "compute"
STAGE = None
FUNCTION = "by_example"
LINE = "tf.map_fn"


def distance(pair):
    return tf.reduce_sum(tf.nn.softplus(tf.abs(pair[0] - pair[1])), -1)


def by_example(labels, scores):
    return tf.map_fn(distance, (labels, scores), fn_output_signature=tf.float32)


def build(workdir, fixed=False):
    model = _parts.regressor()
    loss = (lambda labels, scores: distance((labels, scores))) if fixed else by_example
    model.compile("adam", loss, jit_compile=False)
    return _parts.fitter(model, _parts.batches(100, 256))
