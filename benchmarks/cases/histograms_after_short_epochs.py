"""TensorBoard writes histograms of all weights after each short epoch."""

import _parts
import keras

CAUSE = "host"
STAGE = None
FUNCTION = "TensorBoard"


def build(workdir, fixed=False):
    model = _parts.regressor(0.004, *(keras.layers.Dense(64) for _ in range(8)))
    board = keras.callbacks.TensorBoard(workdir / "logs", histogram_freq=0 if fixed else 1)
    return _parts.fitter(model, _parts.batches(8), epochs=25, callbacks=[board])
