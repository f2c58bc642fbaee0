"""A loop of `train_on_batch` shuffles the whole table to draw each batch."""

import _parts
import numpy as np

CAUSE = "input"
STAGE = None
FUNCTION = None
LINE = "permutation"


def build(workdir, fixed=False):
    model, (x, y) = _parts.regressor(0.004), _parts.table(900_000)

    def train():
        for _ in range(150):
            rows = np.random.randint(0, len(x), 64) if fixed else np.random.permutation(len(x))[:64]
            model.train_on_batch(x[rows], y[rows])

    return train
