"""A loop draws its batches from one long tensor, and estimates the loss now and then."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, text = _torch_parts.network(0.015), torch.rand(100_000)
    optimizer = torch.optim.AdamW(model.parameters())

    def get_batch():
        starts = torch.randint(len(text) - 17, (32,))
        x = torch.stack([text[start : start + 16] for start in starts])
        return x, torch.stack([text[start + 16 : start + 17] for start in starts])

    @torch.no_grad()
    def estimate_loss():
        model.eval()
        losses = [(model(x) - y).square().mean().item() for x, y in (get_batch() for _ in range(4))]
        model.train()
        return sum(losses) / 4

    def train():
        for number in range(150):
            if number % 50 == 0:
                estimate_loss()
            x, y = get_batch()
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad(set_to_none=True)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return train
