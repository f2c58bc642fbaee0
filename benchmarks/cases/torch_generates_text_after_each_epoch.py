"""After each short epoch, a language model writes a sample, token by token."""

import _torch_parts
import torch

CAUSE = "validation"
STAGE = None
FUNCTION = None


@torch.no_grad()
def generate(model, length):
    token = torch.zeros(1, 16)
    for _ in range(length):
        token = model(token).expand(1, 16)


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.002), _torch_parts.table(40)
    step = _torch_parts.stepper(model)

    def train():
        for _ in range(5):
            model.train()
            for x, y in loader:
                step(x, y)
            model.eval()
            generate(model, 5 if fixed else 200)

    return train
