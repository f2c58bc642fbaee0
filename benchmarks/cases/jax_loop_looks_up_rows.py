"""The loop builds each batch from a data frame, one row at a time."""

import _jax_parts as parts
import jax
import numpy as np
import pandas as pd

CAUSE = "input"
STAGE = None
FUNCTION = "train"
LINE = "iloc"


def build(workdir, fixed=False):
    features, targets = parts.table(4096)
    frame, step = pd.DataFrame(features), parts.jitted(0.004)

    def train():
        state, random = parts.start(), np.random.default_rng(0)
        for _ in range(80):
            rows = random.integers(0, len(frame), 768)
            x = features[rows] if fixed else np.stack([frame.iloc[row] for row in rows])
            state, _ = step(state, x, targets[rows])
        jax.block_until_ready(state)

    return train
