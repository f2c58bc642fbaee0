"""Keras trains on PyTorch, with a layer that takes the rows of a batch one by one."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = "EachRow"
LINE = "for row in x"


class EachRow(keras.layers.Layer):
    def call(self, x):
        return torch.stack([torch.softmax(row * 2, 0) + 1 for row in x])

    def compute_output_shape(self, shape):
        return shape


def build(workdir, fixed=False):
    middle = keras.layers.Lambda(lambda x: torch.softmax(x * 2, 1) + 1) if fixed else EachRow()
    layers = [keras.layers.Dense(16), middle, keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("sgd", "mse")
    batches = [(torch.rand(1024, 16), torch.rand(1024, 1))] * 80
    return lambda: model.fit(torch.utils.data.DataLoader(batches, None), verbose=0)
