"""A second compiled function keeps a moving average of the weights."""

import _jax_parts as parts
import jax

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    step, (x, y) = parts.jitted(0.012), parts.table(256)
    blend = jax.jit(lambda old, new: jax.tree.map(lambda a, b: 0.99 * a + 0.01 * b, old, new))

    def train():
        state = parts.start()
        average = state[0]
        for _ in range(150):
            state, _ = step(state, x, y)
            average = blend(average, state[0])
        jax.block_until_ready(average)

    return train
