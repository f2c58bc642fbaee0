"""A loss function loops over the examples of the batch."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = "ranking_loss"


def ranking_loss(scores, y):
    return sum(
        (score - wanted).abs().clamp(min=0.1) for score, wanted in zip(scores, y, strict=True)
    ).mean()


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.002), _torch_parts.table(120, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train():
        for x, y in loader:
            scores = model(x)
            loss = (scores - y).abs().clamp(min=0.1).sum() if fixed else ranking_loss(scores, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train
