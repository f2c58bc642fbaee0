"""A loop takes a batch from its loader, and then tokenizes it in Python."""

import re

import _torch_parts
import torch

CAUSE = "host"
STAGE = None
FUNCTION = "tokenize"


def tokenize(texts):
    return torch.tensor([[len(word) for word in re.findall(r"\w+", text)][:16] for text in texts])


def build(workdir, fixed=False):
    texts = ["some words of a review " * (4 if fixed else 300)] * 32 * 150
    step = _torch_parts.stepper(_torch_parts.network(0.004))

    def train():
        for batch in torch.utils.data.DataLoader(texts, 32):
            x = tokenize(batch).float()
            step(x, x[:, :1])

    return train
