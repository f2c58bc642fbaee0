"""Each step waits 2 ms for its batch, and each fiftieth saves for half a second."""

import time

import _torch_parts
import torch

CAUSE = "host"
STAGE = None
FUNCTION = "save"
LINE = "sleep(0.5"


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(32, 16), torch.rand(32, 1)


def save():
    time.sleep(0.5)


def build(workdir, fixed=False):
    step, loader = (
        _torch_parts.stepper(_torch_parts.network(0.003)),
        torch.utils.data.DataLoader(Rows(), None),
    )

    def train():
        for number, (x, y) in enumerate(loader):
            step(x, y)
            sorted(range(20000), key=abs)
            if not fixed and number % 50 == 49:
                save()

    return train
