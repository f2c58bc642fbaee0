"""A decaying learning rate is a static argument."""

import _jax_parts as parts
import jax

CAUSE = "retracing"
STAGE = None
FUNCTION = "descend"


def descend(params, x, y, rate):
    return jax.tree.map(lambda p, g: p - rate * g, params, jax.grad(parts.loss)(params, x, y))


def build(workdir, fixed=False):
    step, batch = jax.jit(descend, static_argnames=() if fixed else "rate"), parts.table(512)

    def train():
        params, _ = parts.start()
        for number in range(24):
            params = step(params, *batch, rate=0.1 * 0.99**number)
        jax.block_until_ready(params)

    return train
