"""Validation scores each batch in scikit-learn."""

import _jax_parts
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.metrics import f1_score

CAUSE = "validation"
STAGE = None
FUNCTION = "score"
LINE = "f1_score("

forward = jax.jit(lambda params, x: jnp.tanh(x @ params[0]) @ params[1])


def score(outputs):
    pixels = np.tile(np.asarray(outputs).ravel(), 2000)
    return f1_score(pixels > 0, pixels > 0.1, average="macro")


def build(workdir, fixed=False):
    (x, y), step = _jax_parts.table(64), _jax_parts.jitted(0.003)

    def train():
        state = _jax_parts.start()
        for epoch in range(6):
            for _ in range(40):
                state, _ = step(state, x, y)
            for batch in range(20):
                outputs = forward(state[0], x)
                if not fixed or (epoch, batch) == (5, 19):
                    score(outputs)

    return train
