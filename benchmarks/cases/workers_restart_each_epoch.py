"""A loader has workers, but epochs so short that they never get ahead."""

import time

import _parts
import keras

CAUSE = "input"
STAGE = None
FUNCTION = "Shots"


class Shots(keras.utils.PyDataset):
    def __init__(self, length):
        super().__init__(workers=4)
        self.length, self.batch = length, _parts.table(64)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.06)
        return self.batch


def build(workdir, fixed=False):
    model = _parts.regressor(0.016)
    return _parts.fitter(model, Shots(96 if fixed else 4), epochs=1 if fixed else 24)
