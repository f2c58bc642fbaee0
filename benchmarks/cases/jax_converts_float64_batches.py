"""Large batches are float64, as NumPy makes them, so JAX converts each on the host."""

import _jax_parts
import jax
import numpy as np

CAUSE = "input"
STAGE = None
FUNCTION = None
LINE = ""


@jax.jit
def step(state, x, y):
    return _jax_parts.update(state, x[:, : _jax_parts.FEATURES], y)


def build(workdir, fixed=False):
    x, y = np.random.default_rng(0).random((256, 20_000)), _jax_parts.table(256)[1]
    x = x.astype(np.float32) if fixed else x
    return _jax_parts.fitter(step, lambda: [(x, y)] * 300)
