"""A collate function builds a vocabulary for every batch, in workers that are spawned."""

import _torch_parts
import torch

CAUSE = "input"
STAGE = None
FUNCTION = "encode"
LINE = "sorted"

WORDS = [f"word{number * 7919 % 100_003}" for number in range(100_000)]


def encode(rows):
    vocabulary = sorted(WORDS)
    x = torch.stack(rows) / len(vocabulary)
    return x, x[:, :1]


def stack(rows):
    x = torch.stack(rows)
    return x, x[:, :1]


def build(workdir, fixed=False):
    loader = torch.utils.data.DataLoader(
        torch.rand(1600, _torch_parts.WIDTH),
        16,
        collate_fn=stack if fixed else encode,
        num_workers=1,
        multiprocessing_context="spawn",
    )
    return _torch_parts.trainer(loader, 0.005)
