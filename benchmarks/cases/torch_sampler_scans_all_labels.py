"""A batch sampler goes through all labels to balance each batch."""

import random

import _torch_parts
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Balanced"
LINE = "enumerate"


class Balanced(torch.utils.data.Sampler):
    def __init__(self, labels):
        self.labels = labels

    def __iter__(self):
        for _ in range(150):
            wanted = random.randrange(10)
            alike = [index for index, label in enumerate(self.labels) if label == wanted]
            yield random.sample(alike, 32)


def build(workdir, fixed=False):
    rows = torch.rand(500_000, _torch_parts.WIDTH)
    sampler = Balanced([index % 10 for index in range(1000 if fixed else len(rows))])
    dataset = torch.utils.data.TensorDataset(rows, rows[:, :1])
    return _torch_parts.trainer(torch.utils.data.DataLoader(dataset, batch_sampler=sampler), 0.005)
