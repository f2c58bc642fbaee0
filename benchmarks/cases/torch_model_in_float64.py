"""NumPy's data are doubles, and `.double()` made the error about their type go away."""

import _torch_parts
import numpy as np
import torch
from torch import nn

CAUSE = "configuration"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    rows = torch.from_numpy(np.random.default_rng(0).random((60, 512, 64)))
    hidden = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), *hidden, nn.Linear(512, 1))
    step = _torch_parts.stepper(model if fixed else model.double())

    def train():
        for x in rows.float() if fixed else rows:
            step(x, x[:, :1])

    return train
