"""A semi-supervised step fetches unlabelled rows, from a slow share, after its first forward."""

import time

import _torch_parts
import torch
from torch.utils.data import DataLoader, Dataset

CAUSE = "input"
STAGE = None
FUNCTION = "Unlabelled"
LINE = "sleep"


class Unlabelled(Dataset):
    def __init__(self, read_s):
        self.read_s = read_s

    def __len__(self):
        return 160

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return torch.rand(_torch_parts.WIDTH)


def forever(loader):
    while True:
        yield from loader


def build(workdir, fixed=False):
    model, labelled = _torch_parts.network(0.002), _torch_parts.table(200)
    unlabelled = forever(DataLoader(Unlabelled(0 if fixed else 0.001), 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train():
        for x, y in labelled:
            loss = (model(x) - y).square().mean()
            loss = loss + model(next(unlabelled)).var()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train
