"""A loop takes each batch out of a wide pandas frame by a mask."""

import _torch_parts
import numpy as np
import pandas as pd
import torch

CAUSE = "input"
STAGE = None
FUNCTION = None
LINE = "isin"


def build(workdir, fixed=False):
    step = _torch_parts.stepper(_torch_parts.network(0.002))
    frame = pd.DataFrame(np.random.rand(100_000, 16).astype("f4"))
    frame.index = frame.index.astype(str)

    def train():
        for start in range(0, 32 * 400, 32):
            names = [str(number) for number in range(start, start + 32)]
            rows = frame[start : start + 32] if fixed else frame[frame.index.isin(names)]
            x = torch.tensor(rows.to_numpy())
            step(x, x[:, :1])

    return train
