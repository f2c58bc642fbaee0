"""A loop with no loader estimates its loss on many batches every few steps."""

import _torch_parts
import torch

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, rows = _torch_parts.network(0.004), torch.rand(10_000, 16)
    step = _torch_parts.stepper(model)

    def get_batch():
        x = rows[torch.randint(len(rows), (128,))]
        return x, x[:, :1]

    @torch.no_grad()
    def estimate_loss():
        model.eval()
        losses = torch.zeros(50)
        for number in range(50):
            x, y = get_batch()
            losses[number] = (model(x) - y).square().mean().item()
        model.train()
        return losses.mean()

    def train():
        for number in range(100):
            if number % (100 if fixed else 10) == 0:
                estimate_loss()
            step(*get_batch())

    return train
