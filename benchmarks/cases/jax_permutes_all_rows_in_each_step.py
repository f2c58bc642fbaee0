"""A loop draws each batch by permuting all rows on the device. That call returns at once."""

import _jax_parts as parts
import jax

CAUSE = "input"
STAGE = None
FUNCTION = None
LINE = "permutation"


def build(workdir, fixed=False):
    step, (x, y) = parts.jitted(0.004), jax.device_put(parts.table(60_000))

    def draw(key):
        if fixed:
            return jax.random.randint(key, (64,), 0, len(x))
        return jax.random.permutation(key, len(x))[:64]

    def train():
        state = parts.start()
        for key in jax.random.split(jax.random.key(0), 100):
            rows = draw(key)
            state, _ = step(state, x[rows], y[rows])
        jax.block_until_ready(state)

    return train
