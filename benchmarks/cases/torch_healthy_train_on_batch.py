"""A loop calls Keras's `train_on_batch` on PyTorch. Its optimizer takes a third of a step."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    layers = [keras.layers.Dense(1024, "relu"), keras.layers.Dense(1024), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("adam", "mse")
    x = np.random.default_rng(1).random((256, 16), "f4")

    def train():
        for _ in range(100):
            model.train_on_batch(x, x[:, :1])

    return train
