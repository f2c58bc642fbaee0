"""A custom loop flips each picture in Python, after `tf.data`."""

import _parts
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = "augment"


def augment(pictures):
    return np.stack([np.roll(np.fliplr(picture), 2, 0).clip(0, 1) for picture in pictures.numpy()])


def build(workdir, fixed=False):
    step = _parts.tape_step(_parts.regressor(0.001, shape=(16, 16)))
    data = _parts.batches(20, 256, 16, 16).repeat(20).prefetch(2)

    def train():
        for x, y in data:
            step(x if fixed else augment(x), y)

    return train
