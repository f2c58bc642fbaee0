"""Only the validation loader has a slow dataset, and no workers."""

import time

import _torch_parts
import torch

CAUSE = "validation"
STAGE = None
FUNCTION = "Scans"
LINE = "sleep"


class Scans(torch.utils.data.Dataset):
    def __init__(self, read_s):
        self.read_s = read_s

    def __len__(self):
        return 16 * 20

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return torch.ones(_torch_parts.WIDTH), torch.ones(1)


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.003), _torch_parts.table(50)
    step, held_out = (
        _torch_parts.stepper(model),
        torch.utils.data.DataLoader(Scans(0 if fixed else 0.002), 16),
    )

    def train():
        for _ in range(3):
            for x, y in loader:
                step(x, y)
            with torch.no_grad():
                sum(float((model(x) - y).abs().sum()) for x, y in held_out)

    return train
