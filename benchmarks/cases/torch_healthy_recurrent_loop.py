"""A model steps a GRU cell through time, with as many moments as examples."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell = torch.nn.Linear(16, 256), torch.nn.GRUCell(256, 256)

    def forward(self, x):
        state = None
        for moment in self.first(x.expand(32, -1, -1)):
            state = self.cell(moment, state)
        return state[:, :1]


def build(workdir, fixed=False):
    step, loader = _torch_parts.stepper(Reader()), _torch_parts.table(50)

    def train():
        for x, y in loader:
            step(x, y)

    return train
