"""A language model's loop cuts its next batch from a file, row by row, after the forward pass."""

import _torch_parts
import numpy as np
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "cut_batch"
LINE = "stack"
WIDTH = _torch_parts.WIDTH


def build(workdir, fixed=False):
    np.zeros(200_000, "f4").tofile(workdir / "tokens")
    tokens = np.memmap(workdir / "tokens", "f4", "r")
    model = _torch_parts.network(0.002)
    optimizer = torch.optim.AdamW(model.parameters())

    def cut_batch():
        starts = torch.randint(len(tokens) - WIDTH, (600,))
        if fixed:
            return torch.tensor(tokens[starts.numpy()[:, None] + np.arange(WIDTH)])
        return torch.stack([torch.tensor(tokens[start : start + WIDTH]) for start in starts])

    def train():
        x = cut_batch()
        for _ in range(300):
            loss = model(x).square().mean()
            x = cut_batch()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train
