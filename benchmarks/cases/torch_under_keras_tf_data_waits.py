"""Keras trains on PyTorch, from a tf.data pipeline that waits in a map."""

import os
import time

os.environ["KERAS_BACKEND"] = "torch"

import keras
import tensorflow as tf

CAUSE = "input"
STAGE = "map"
FUNCTION = "download"


def download(rows):
    time.sleep(0.06)
    return rows


def build(workdir, fixed=False):
    layers = [keras.layers.Dense(1024, "relu"), keras.layers.Dense(1024), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("adam", "mse")
    rows = tf.data.Dataset.from_tensors(tf.ones((256, 16))).repeat(60)
    rows = rows.map(
        lambda x: (tf.ensure_shape(tf.numpy_function(download, [x], x.dtype), x.shape), x[:, :1]),
        num_parallel_calls=8 if fixed else None,
        use_unbounded_threadpool=fixed,
    )
    return lambda: model.fit(rows, verbose=0, shuffle=False)
