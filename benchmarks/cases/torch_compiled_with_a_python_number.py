"""A compiled model takes the step's number as a string, so each one compiles anew."""

import _torch_parts
import torch

CAUSE = "retracing"
STAGE = None
FUNCTION = None


class Tagged(torch.nn.Linear):
    def forward(self, x, tag):
        return super().forward(x) * len(tag)


def build(workdir, fixed=False):
    model = torch.compile(Tagged(_torch_parts.WIDTH, 1), backend="aot_eager")
    optimizer, busy = torch.optim.SGD(model.parameters(), 0.01), _torch_parts.Busy(0.005)

    def train():
        for number, (x, y) in enumerate(_torch_parts.table(60)):
            loss = (busy(model(x, "step" if fixed else f"step {number}")) - y).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train
