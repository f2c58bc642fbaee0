"""Only the gradient is jitted, and Optax updates op by op."""

import _jax_parts as parts
import jax
import optax

CAUSE = "eager"
STAGE = None
FUNCTION = None


def apply(params, moments, gradients):
    changes, moments = parts.optimizer.update(gradients, moments)
    return optax.apply_updates(params, changes), moments


def build(workdir, fixed=False):
    gradient, batch = jax.jit(jax.grad(parts.loss)), parts.table(256)
    update = jax.jit(apply) if fixed else apply

    def train():
        params, moments = parts.start(layers=12)
        for _ in range(150):
            params, moments = update(params, moments, gradient(params, *batch))
        jax.block_until_ready(params)

    return train
