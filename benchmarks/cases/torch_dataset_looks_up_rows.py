"""A dataset takes each example from a frame with `iloc`."""

import _torch_parts
import pandas as pd
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Customers"
LINE = "iloc"


class Customers(torch.utils.data.Dataset):
    def __init__(self, as_array):
        self.frame = pd.DataFrame(torch.rand(20_000, _torch_parts.WIDTH + 1).numpy())
        self.array = torch.tensor(self.frame.to_numpy()) if as_array else None

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        if self.array is not None:
            return self.array[index, :-1], self.array[index, -1:]
        row = self.frame.iloc[index, :-1]
        label = self.frame.iloc[index, -1]
        x = torch.tensor(row.values, dtype=torch.float32)
        return x, torch.tensor([label])


def build(workdir, fixed=False):
    return _torch_parts.trainer(torch.utils.data.DataLoader(Customers(fixed), 128), 0.005)
