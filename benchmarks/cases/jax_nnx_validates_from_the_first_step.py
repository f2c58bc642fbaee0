"""A Flax NNX loop evaluates all held-out data at steps 0, 5, 10 and so on."""

import _jax_parts as parts
import numpy as np
import optax
from flax import nnx

CAUSE = "validation"
STAGE = None
FUNCTION = None


def measure_loss(model, x, y):
    return ((parts.pause(model(x), 0.004) - y) ** 2).mean()


@nnx.jit
def step(model, optimizer, x, y):
    optimizer.update(model, nnx.grad(measure_loss)(model, x, y))


def build(workdir, fixed=False):
    model, evaluate = nnx.Linear(parts.FEATURES, 1, rngs=nnx.Rngs(0)), nnx.jit(measure_loss)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    training, held_out = [parts.table(256)] * 120, [parts.table(256)] * 16

    def train():
        scores = []
        for number, (x, y) in enumerate(training):
            step(model, optimizer, x, y)
            if number % (120 if fixed else 5) == 0:
                scores.append(np.mean([evaluate(model, x, y) for x, y in held_out]))

    return train
