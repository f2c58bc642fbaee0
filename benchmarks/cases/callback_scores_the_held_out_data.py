"""A callback predicts all held-out data after each epoch, for an F1 score."""

import _parts
import keras
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = "F1"


class F1(keras.callbacks.Callback):
    def __init__(self, size):
        super().__init__()
        self.x, self.size = _parts.table(32 * 150)[0], size

    def on_epoch_end(self, epoch, logs=None):
        predicted = self.model.predict(self.x, batch_size=self.size, verbose=0)
        logs["f1"] = np.mean(predicted > 0.5)


def build(workdir, fixed=False):
    callbacks = [F1(2048 if fixed else 32)]
    return _parts.fitter(_parts.regressor(0.004), _parts.batches(40), epochs=5, callbacks=callbacks)
