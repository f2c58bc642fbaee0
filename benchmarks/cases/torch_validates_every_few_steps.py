"""The whole held-out set is evaluated after every fifth step."""

import _torch_parts
import torch

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, loader, held_out = _torch_parts.network(0.006), *map(_torch_parts.table, (100, 10))
    step = _torch_parts.stepper(model)

    def train():
        for number, (x, y) in enumerate(loader, 1):
            step(x, y)
            if number % (100 if fixed else 5) == 0:
                with torch.no_grad():
                    sum(model(x).mean().item() for x, _ in held_out)

    return train
