"""The step calls back a metric that is written in Python."""

import _jax_parts as parts
import jax
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = "rank"


def rank(y):
    values = np.asarray(y).ravel().tolist()
    return np.float32(sum(first < second for first in values for second in values))


def build(workdir, fixed=False):
    @jax.jit
    def step(state, x, y):
        state, loss = parts.update(state, x, y, 0.003)
        return state, loss if fixed else jax.pure_callback(rank, loss, y + loss)

    batches = [parts.table(640)] * 60
    return parts.fitter(step, lambda: batches)
