"""A slow training job. The training is real, and a pause simulates storage that is far away."""

import time
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def read_picture(number: int) -> Any:
    time.sleep(0.003)
    return np.full((1, 24, 24), number % 4 / 4, np.float32)


class Pictures(Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 960

    def __getitem__(self, number: int) -> tuple[Any, int]:
        return read_picture(number), number % 4


train_data = DataLoader(Pictures(), batch_size=16)

# In here, the layers draw none of your own random numbers.
with torch.random.fork_rng(devices=[]):
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    )
optimizer = torch.optim.Adam(network.parameters())


def train_step(batch: Any) -> None:
    pictures, labels = batch
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(pictures), labels).backward()
    optimizer.step()


if __name__ == "__main__":
    print("Training a small network on generated pictures. A pause simulates slow storage.")
    for _ in range(2):
        for batch in train_data:
            train_step(batch)
