"""A search over learning rates builds and compiles a model for each trial."""

import _parts
import keras
import numpy as np

CAUSE = "retracing"
STAGE = None
FUNCTION = None
LINE = "model.compile("


def make_model():
    model = keras.Sequential([keras.Input((16,)), *(keras.layers.Dense(n) for n in (64, 64, 1))])
    model.compile("adam", "mse", jit_compile=False)
    return model


def build(workdir, fixed=False):
    data, kept = _parts.batches(25, 256), make_model()
    weights = kept.get_weights()

    def train():
        for rate in np.geomspace(1e-4, 1e-2, 8):
            model = kept if fixed else make_model()
            model.set_weights(weights)
            model.optimizer.learning_rate = rate
            model.fit(data, epochs=2, shuffle=False, verbose=0)

    return train
