"""A generator pads token lists in Python, and then makes arrays of them."""

import _jax_parts
import jax.numpy as jnp
import numpy as np

CAUSE = "input"
STAGE = None
FUNCTION = "batches"
LINE = "for word in"


def batches(words):
    texts = [["word"] * words] * 64
    for _ in range(500):
        rows = [[len(word) % 7 for word in text][:32] for text in texts]
        x = jnp.asarray(np.array(rows, "f4"))
        yield x, np.ones((64, 1), "f4")


def build(workdir, fixed=False):
    return _jax_parts.fitter(_jax_parts.jitted(0.001), lambda: batches(32 if fixed else 1000))
