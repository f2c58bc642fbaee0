"""Two workers are too few for a transform that is slow."""

import time

import _torch_parts
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "Denoise"
LINE = "time.sleep"


class Denoise:
    def __call__(self, picture):
        picture = picture * 0.5
        time.sleep(0.004)
        return picture


class Pictures(torch.utils.data.Dataset):
    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 1600

    def __getitem__(self, index):
        picture = torch.rand(_torch_parts.WIDTH)
        for transform in self.transforms:
            picture = transform(picture)
        return picture, picture[:1]


def build(workdir, fixed=False):
    pictures = Pictures([torch.abs, Denoise()])
    loader = torch.utils.data.DataLoader(pictures, 16, num_workers=8 if fixed else 2)
    return _torch_parts.trainer(loader, 0.008)
