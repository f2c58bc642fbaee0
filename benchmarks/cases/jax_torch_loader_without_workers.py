"""A torch DataLoader with no workers feeds a JAX step."""

import time

import _jax_parts as parts
import jax
import numpy as np
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Slides"
LINE = "time.sleep"


class Slides(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.y = parts.table(640)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(0.002)  # the drive
        return self.x[index], self.y[index]


def stack(examples):
    return [np.stack(column) for column in zip(*examples, strict=True)]


def build(workdir, fixed=False):
    loader = torch.utils.data.DataLoader(Slides(), 16, collate_fn=stack, num_workers=6 * fixed)
    step = parts.jitted(0.008)

    def train():
        state = parts.start()
        for _ in range(2):
            for x, y in loader:
                state, _ = step(state, x, y)
        jax.block_until_ready(state)

    return train
