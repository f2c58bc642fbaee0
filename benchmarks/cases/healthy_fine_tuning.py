"""A model is trained, compiled again with a lower rate, and trained on."""

import _parts
import keras

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, data = _parts.regressor(0.015), _parts.batches(40)

    def train():
        model.fit(data, epochs=2, shuffle=False, verbose=0)
        model.compile(keras.optimizers.Adam(1e-5), "mse", jit_compile=False)
        model.fit(data, epochs=2, shuffle=False, verbose=0)
        model.evaluate(data, verbose=0)

    return train
