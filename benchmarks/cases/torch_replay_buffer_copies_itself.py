"""An agent copies its whole replay buffer to a list for each sample."""

import collections
import random

import _torch_parts
import numpy as np
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Replay"
LINE = "list(self.items)"


class Replay:
    def __init__(self, fixed):
        rows = [np.random.rand(16).astype("f4")] * 600_000
        self.items, self.fixed = rows if fixed else collections.deque(rows), fixed

    def sample(self, size):
        items = self.items if self.fixed else list(self.items)
        chosen = random.sample(items, size)
        x = torch.from_numpy(np.stack(chosen))
        return x, x[:, :1]


def build(workdir, fixed=False):
    step, replay = _torch_parts.stepper(_torch_parts.network(0.002)), Replay(fixed)

    def train():
        for _ in range(500):
            x, y = replay.sample(32)
            step(x, y)

    return train
