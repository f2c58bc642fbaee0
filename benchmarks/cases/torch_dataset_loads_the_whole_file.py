"""A dataset loads its whole file to take one row."""

import _torch_parts
import numpy as np
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Features"
LINE = "np.load"


class Features(torch.utils.data.Dataset):
    def __init__(self, path, mode):
        self.path, self.mode = path, mode

    def __len__(self):
        return 8 * 120

    def __getitem__(self, index):
        rows = np.load(self.path, self.mode)
        row = torch.tensor(rows[index])
        return row, row[:1]


def build(workdir, fixed=False):
    np.save(workdir / "rows.npy", np.ones((300_000, _torch_parts.WIDTH), "f4"))
    dataset = Features(workdir / "rows.npy", "r" if fixed else None)
    return _torch_parts.trainer(torch.utils.data.DataLoader(dataset, 8), 0.006)
