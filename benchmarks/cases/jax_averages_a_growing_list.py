"""A loop turns its list of losses into an array after every step."""

import _jax_parts as parts
import jax
import jax.numpy as jnp

CAUSE = "retracing"
STAGE = None
FUNCTION = None
LINE = "jnp.array"


def build(workdir, fixed=False):
    step, (x, y) = parts.jitted(0.005), parts.table(256)

    def train():
        state, losses = parts.start(), []
        for _ in range(70):
            state, value = step(state, x, y)
            losses.append(value)
            if not fixed:
                float(jnp.array(losses).mean())
        jax.block_until_ready(state)

    return train
