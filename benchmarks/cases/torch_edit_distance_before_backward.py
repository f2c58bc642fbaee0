"""An error rate is worked out in plain Python, between the forward and the backward pass."""

import _torch_parts
import torch

CAUSE = "host"
STAGE = None
FUNCTION = "count_edits"


def count_edits(said, heard):
    row = list(range(len(heard) + 1))
    for i, letter in enumerate(said, 1):
        before, row = row, [i]
        for j, other in enumerate(heard, 1):
            row.append(min(before[j] + 1, row[-1] + 1, before[j - 1] + (letter != other)))
    return row[-1]


def build(workdir, fixed=False):
    model, loader, errors = _torch_parts.network(0.003), _torch_parts.table(400), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train():
        for x, y in loader:
            output = model(x)
            if not fixed:
                errors.append(count_edits(output.round().tolist() * 4, y.round().tolist() * 4))
            loss = (output - y).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train
