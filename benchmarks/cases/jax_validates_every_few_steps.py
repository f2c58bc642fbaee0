"""All held-out data is evaluated after every fifth step."""

import _jax_parts as parts
import jax
import numpy as np

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    step, evaluate = parts.jitted(0.008), jax.jit(lambda p, x, y: parts.loss(p, x, y, 0.006))
    training, held_out = [parts.table(256)] * 60, [parts.table(256)] * 24

    def train():
        state, scores = parts.start(), []
        for number, (x, y) in enumerate(training, 1):
            state, _ = step(state, x, y)
            if number % (60 if fixed else 5) == 0:
                scores.append(np.mean([evaluate(state[0], x, y) for x, y in held_out]))

    return train
