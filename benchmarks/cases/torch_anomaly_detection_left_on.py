"""A line from hunting a NaN makes autograd note a stack for every op."""

import _torch_parts
import torch

CAUSE = "configuration"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    torch.autograd.set_detect_anomaly(not fixed)
    layers = [torch.nn.Linear(_torch_parts.WIDTH, _torch_parts.WIDTH) for _ in range(30)]
    step = _torch_parts.stepper(torch.nn.Sequential(*layers, _torch_parts.network(0.002)))
    loader = _torch_parts.table(150, 256)

    def train():
        for x, y in loader:
            step(x, y)

    return train
