"""A frozen teacher labels each batch, and the student learns from that."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    teacher, loader = _torch_parts.network(0.012).eval(), _torch_parts.table(120)
    step = _torch_parts.stepper(_torch_parts.network(0.005))

    def train():
        for x, _ in loader:
            with torch.no_grad():
                labels = teacher(x)
            step(x, labels)

    return train
