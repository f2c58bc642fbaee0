"""After each epoch a sample is written, with one `predict` for each token."""

import _parts
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = None
LINE = "model.predict("


def write_sample(predict, window):
    for _ in range(12):
        window = np.roll(window, -1)
        window[0, -1] = predict(window)[0, 0]


def build(workdir, fixed=False):
    model, data = _parts.regressor(0.004), _parts.batches(40)
    quiet = lambda window: model.predict(window, verbose=0)  # noqa: E731

    def train():
        for _ in range(5):
            model.fit(data, shuffle=False, verbose=0)
            write_sample(model.predict_on_batch if fixed else quiet, np.zeros((1, 16), "f4"))

    return train
