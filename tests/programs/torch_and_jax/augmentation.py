"""Workers that stay augment pictures, with the generators of Python, NumPy and PyTorch."""

import random

import numpy as np
import torch
from _common import save, set_up
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler


def augment(picture):
    top, left = np.random.randint(0, 5, 2)
    picture = picture[:, top : top + 20, left : left + 20]
    if random.random() < 0.5:
        picture = picture.flip(-1)
    return picture + 0.05 * torch.randn_like(picture)


class Pictures(Dataset):
    def __init__(self, count, transform):
        self.pictures, self.labels = torch.rand(count, 3, 24, 24), torch.randint(3, (count,))
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.pictures[index]), self.labels[index]


if __name__ == "__main__":
    set_up(2)
    pictures = Pictures(400, augment)
    sampler = WeightedRandomSampler(pictures.labels + 1.0, 960)
    loader = DataLoader(pictures, 16, sampler=sampler, num_workers=2, persistent_workers=True)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 3, 2), nn.Flatten(), nn.LazyLinear(3)
    )
    model(pictures[0][0][None])
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=2 * len(loader))
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
        average.update_parameters(model)
    save(weights=model, optimizer=optimizer, average=average)
