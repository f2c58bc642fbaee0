"""A loop empties caches and collects garbage after each step."""

import gc

import _torch_parts
import torch

CAUSE = "host"
STAGE = None
FUNCTION = None
LINE = "gc.collect"


def build(workdir, fixed=False):
    step, loader = _torch_parts.stepper(_torch_parts.network(0.01)), _torch_parts.table(40)

    def train():
        for x, y in loader:
            step(x, y)
            if not fixed:
                gc.collect()
                torch.cuda.empty_cache()

    return train
