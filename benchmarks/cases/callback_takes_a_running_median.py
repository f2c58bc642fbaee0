"""A callback sorts all losses in Python after each batch, and then calls NumPy."""

import statistics

import _parts
import keras
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = "Smoother"
LINE = "median"


class Smoother(keras.callbacks.Callback):
    def __init__(self, earlier):
        super().__init__()
        self.losses = np.random.rand(earlier).tolist()

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])
        self.middle = statistics.median(self.losses)
        self.recent = np.sort(np.array(self.losses[-600:]))


def build(workdir, fixed=False):
    callback = Smoother(10 if fixed else 20_000)
    return _parts.fitter(_parts.regressor(0.001), _parts.batches(600), callbacks=[callback])
