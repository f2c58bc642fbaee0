"""A loop keeps a large tensor from each step."""

import _torch_parts
import torch

CAUSE = "memory"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, loader, kept = _torch_parts.network(0.01), _torch_parts.table(400), []
    step = _torch_parts.stepper(model)

    def train():
        for x, y in loader:
            step(x, y)
            maps = torch.ones(1_000_000)
            kept.append(float(maps[0]) if fixed else maps)

    return train
