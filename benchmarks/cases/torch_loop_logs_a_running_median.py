"""A loop sorts all of its losses in Python after each step, and then formats a tensor."""

import statistics

import _torch_parts
import torch

CAUSE = "host"
STAGE = None
FUNCTION = "log"
LINE = "median"


def log(history, loss):
    history.append(loss.item())
    middle = statistics.median(history)
    spread = torch.tensor(history[-10:]).std()
    return f"{middle:.3f} {spread:.3f}"


def build(workdir, fixed=False):
    step, loader = _torch_parts.stepper(_torch_parts.network(0.002)), _torch_parts.table(500)
    history = torch.rand(10 if fixed else 20_000).tolist()

    def train():
        for x, y in loader:
            log(history, step(x, y))

    return train
