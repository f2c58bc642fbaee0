"""The loop saves a large checkpoint after every step."""

import _torch_parts
import torch

CAUSE = "host"
STAGE = None
FUNCTION = "keep"
LINE = "torch.save"


def keep(state, path):
    torch.save(state, path)


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.006), _torch_parts.table(120)
    step, embeddings = _torch_parts.stepper(model), torch.rand(4_000_000)

    def train():
        for number, (x, y) in enumerate(loader):
            step(x, y)
            if not fixed or number == 0:
                keep([model.state_dict(), embeddings], workdir / "latest.pt")

    return train
