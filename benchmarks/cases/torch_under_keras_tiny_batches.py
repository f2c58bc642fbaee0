"""Keras trains a small model on PyTorch, four rows at a time."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np

CAUSE = "small_batch"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("adam", "mse")
    x = np.random.default_rng(1).random((8192, 16), "f4")
    return lambda: model.fit(x, x[:, :1], batch_size=256 if fixed else 4, verbose=0)
