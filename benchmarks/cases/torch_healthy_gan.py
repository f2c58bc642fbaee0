"""A GAN trains two models with two optimizers on each batch."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    critic = _torch_parts.network(0.004)
    generator = torch.nn.Sequential(torch.nn.Linear(8, 16), _torch_parts.Busy(0.004))
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    loader = _torch_parts.table(60)

    def train():
        for _ in range(2):
            for real, _ in loader:
                fake = generator(torch.randn(len(real), 8))
                optimizers[0].zero_grad()
                critic(real).mean().neg().backward()
                critic(fake.detach()).mean().backward()
                optimizers[0].step()
                optimizers[1].zero_grad()
                critic(fake).mean().neg().backward()
                optimizers[1].step()

    return train
