"""Gradients are accumulated over four batches and clipped. Workers hide a slow dataset."""

import time

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(_torch_parts.WIDTH), torch.rand(1)


def build(workdir, fixed=False):
    model = _torch_parts.network(0.02)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(Remote(), 8, num_workers=2)

    def train():
        for _ in range(3):
            for number, (x, y) in enumerate(loader, 1):
                (model(x) - y).square().mean().backward()
                if number % 4 == 0:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()

    return train
