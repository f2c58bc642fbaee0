"""A generator scales each number in Python. A batch takes less than a turn of the GIL."""

import _jax_parts as parts
import numpy as np

CAUSE = "input"
STAGE = None
FUNCTION = "scaled_batches"


def scaled_batches(x, y, fixed):
    for _ in range(500):
        rows = x * 2 - 1 if fixed else [[float(value) * 2 - 1 for value in row] for row in x]
        yield np.asarray(rows, "float32"), y


def build(workdir, fixed=False):
    x, y = parts.table(384)
    step = parts.jitted(0.0)

    def train():
        state, losses = parts.start(), []
        for batch in scaled_batches(x, y, fixed):
            state, loss = step(state, *batch)
            losses.append(loss)

    return train
