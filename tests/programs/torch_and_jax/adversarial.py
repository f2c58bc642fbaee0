"""A GAN: three backward passes and two optimizers for each batch, and samples now and then."""

import torch
from _common import save, set_up
from torch import nn
from torch.utils.data import DataLoader


def judge(logits, *, is_real):
    return nn.functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))


if __name__ == "__main__":
    set_up(5)
    points = torch.randn(32 * 60, 16) + 2
    loader = DataLoader(points, 32, shuffle=True, num_workers=1, persistent_workers=True)
    generator = nn.Sequential(nn.Linear(8, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 16))
    critic = nn.Sequential(nn.Linear(16, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    for_generator = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    for_critic = torch.optim.Adam(critic.parameters(), 2e-4, betas=(0.5, 0.999))
    fixed_noise, samples = torch.randn(4, 8), []
    for _ in range(2):
        for number, real in enumerate(loader):
            critic.zero_grad()
            judge(critic(real), is_real=True).backward()
            fake = generator(torch.randn(len(real), 8))
            judge(critic(fake.detach()), is_real=False).backward()
            for_critic.step()

            generator.zero_grad()
            judge(critic(fake), is_real=True).backward()
            for_generator.step()
            if number % 25 == 0:
                with torch.no_grad():
                    samples.append(generator(fixed_noise))
    save(weights=[generator, critic], optimizer=[for_generator, for_critic], samples=samples)
