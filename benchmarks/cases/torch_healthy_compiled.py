"""A compiled model compiles again for its short last batch and for validation, once each."""

import _torch_parts
import torch
from torch.utils.data import DataLoader

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model = torch.compile(_torch_parts.network(0.02), backend="aot_eager")
    step = _torch_parts.stepper(model)
    loader, held_out = (DataLoader(_torch_parts.table(n).dataset, 30) for n in (50, 4))

    def train():
        for _ in range(3):
            for x, y in loader:
                step(x, y)
            with torch.no_grad():
                sum(model(x).mean().item() for x, _ in held_out)

    return train
