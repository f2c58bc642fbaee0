"""A loop slices its batches from a tensor, and augments each row in Python."""

import _torch_parts
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "jitter"


def jitter(rows):
    return torch.stack([(row + 0.1 * torch.randn_like(row)).clamp(0, 1).flip(0) for row in rows])


def build(workdir, fixed=False):
    step, rows = _torch_parts.stepper(_torch_parts.network(0.004)), torch.rand(150 * 1024, 16)

    def train():
        for first in range(0, len(rows), 1024):
            batch = rows[first : first + 1024]
            x = (batch + 0.1 * torch.randn_like(batch)).clamp(0, 1) if fixed else jitter(batch)
            step(x, batch[:, :1])

    return train
