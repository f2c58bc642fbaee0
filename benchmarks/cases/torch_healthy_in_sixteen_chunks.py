"""Each batch is split into chunks that fit in memory, whose gradients add up to one update."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.005), _torch_parts.table(30, 512)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train():
        for x, y in loader:
            optimizer.zero_grad()
            for rows, labels in zip(x.chunk(16), y.chunk(16), strict=True):
                torch.nn.functional.mse_loss(model(rows), labels).div(16).backward()
            optimizer.step()

    return train
