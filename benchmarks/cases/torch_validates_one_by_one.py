"""The validation loader was left at its default batch size of 1."""

import _torch_parts
import torch

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.0005), _torch_parts.table(60, 256)
    step, held_out = (
        _torch_parts.stepper(model),
        _torch_parts.table(*(4, 256) if fixed else (1024, 1)),
    )

    def train():
        for _ in range(3):
            model.train()
            for x, y in loader:
                step(x, y)
            model.eval()
            with torch.no_grad():
                sum(float((model(x) - y).abs().sum()) for x, y in held_out)

    return train
