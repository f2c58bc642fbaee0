"""A rank correlation from SciPy is computed between the forward and the backward pass."""

import _torch_parts
import numpy as np
import torch
from scipy.stats import kendalltau

CAUSE = "host"
STAGE = None
FUNCTION = "score"
LINE = "kendalltau"


def score(seen):
    return kendalltau(seen, seen[::-1])


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.005), _torch_parts.table(120)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), np.random.rand(50_000)

    def train():
        for x, y in loader:
            loss = (model(x) - y).square().mean()
            if not fixed:
                score(seen)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train
