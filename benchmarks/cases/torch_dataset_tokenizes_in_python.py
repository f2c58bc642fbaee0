"""A dataset splits each text in Python, and then makes a tensor of it."""

import _torch_parts
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Reviews"
LINE = "split"


class Reviews(torch.utils.data.Dataset):
    def __init__(self, words):
        self.text = "Some words " * words

    def __len__(self):
        return 32 * 150

    def __getitem__(self, index):
        numbers = [len(word.strip(".,")) for word in self.text.lower().split()]
        row = torch.tensor(numbers[: _torch_parts.WIDTH], dtype=torch.float32)
        return row, row[:1]


def build(workdir, fixed=False):
    loader = torch.utils.data.DataLoader(Reviews(8 if fixed else 2000), 32)
    return _torch_parts.trainer(loader, 0.005)
