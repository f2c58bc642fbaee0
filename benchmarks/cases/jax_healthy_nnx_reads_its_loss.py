"""A Flax NNX loop reads its loss in every step, validates briefly, and has a short last batch."""

import _jax_parts as parts
import optax
from flax import nnx

CAUSE = "compute"
STAGE = None
FUNCTION = None


def error(model, x, y):
    return ((parts.pause(model(x), 0.025) - y) ** 2).mean()


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(error)(model, x, y)
    optimizer.update(model, gradients)
    return loss


def build(workdir, fixed=False):
    rngs, evaluate = nnx.Rngs(0), nnx.jit(error)
    model = nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    (x, y), held_out = parts.table(30 * 64 + 9), [parts.table(64)] * 2

    def train():
        losses = []
        for _ in range(3):
            for first in range(0, len(x), 64):
                rows = slice(first, first + 64)
                losses.append(float(train_step(model, optimizer, x[rows], y[rows])))
            losses += [float(evaluate(model, *batch)) for batch in held_out]

    return train
