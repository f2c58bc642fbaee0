"""A dataset lists and sorts its folder for every example."""

import os

import _torch_parts
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Files"
LINE = "os.listdir"


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, names):
        self.folder, self.names = folder, names

    def __len__(self):
        return 1600

    def __getitem__(self, index):
        names = self.names or sorted(os.listdir(self.folder))
        row = torch.full((_torch_parts.WIDTH,), float(len(names[index])))
        return row, row[:1]


def build(workdir, fixed=False):
    for number in range(2000):
        (workdir / f"{number}.txt").touch()
    dataset = Files(workdir, sorted(os.listdir(workdir)) if fixed else None)
    return _torch_parts.trainer(torch.utils.data.DataLoader(dataset, 16), 0.006)
