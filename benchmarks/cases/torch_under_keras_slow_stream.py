"""Keras trains on PyTorch, from a DataLoader whose IterableDataset waits for each row."""

import os
import time

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Rows"
LINE = "time.sleep"


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __iter__(self):
        for row in torch.rand(800, 16):
            time.sleep(self.delay_s)
            yield row, row[:1]


def build(workdir, fixed=False):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    loader = torch.utils.data.DataLoader(Rows(0 if fixed else 0.001), 16)
    held_out = torch.rand(32, 16).numpy(), torch.rand(32, 1).numpy()
    return lambda: model.fit(loader, epochs=2, validation_data=held_out, verbose=0)
