"""Small PyTorch jobs for experiments. Nothing here sets a seed, so that tests can choose to."""

import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

torch.set_num_threads(1)  # on busy cores, threads that wait for each other make steps erratic


class Learner:
    """Has every kind of state that a step changes."""

    def __init__(self, step_s=0.0, dropout=0.2):
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 1)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.average = [weight.detach().clone() for weight in self.model.parameters()]
        self.noise = torch.Generator()
        self.total = torch.zeros(())
        self.losses = []
        self.step_s = step_s

    def step(self, batch):
        x, y = batch
        self.model.train()
        x = x + torch.rand(x.shape, generator=self.noise) * random.random() * np.random.rand()
        loss = (self.model(x).squeeze(1) - y).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        for mean, weight in zip(self.average, self.model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.1)
        self.total += loss.detach()
        self.losses.append(loss.item())
        time.sleep(self.step_s)

    def state(self):
        grads = [weight.grad for weight in self.model.parameters()]
        parts = self.model, self.optimizer, self.scheduler
        own = grads, self.average, self.total, self.losses, self.model.training
        draws = self.noise.get_state(), torch.get_rng_state(), random.getstate()
        return bits([[part.state_dict() for part in parts], own, draws, np.random.get_state()])


def bits(value):
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [bits(part) for part in value]
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    return value.tobytes() if isinstance(value, np.ndarray) else value


def example(index):
    return torch.full((4,), index / 100), torch.tensor(float(index))


class Slow(Dataset):
    def __init__(self, count=400, read_s=0.0, transform=None):
        self.names = [f"{index}.png" for index in range(count)]
        self.read_s = read_s
        self.transform = transform

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        time.sleep(self.read_s)
        x, y = example(int(self.names[index].split(".")[0]))
        if self.transform:
            x = self.transform(x)
        return x, y


class Stream(IterableDataset):
    def __init__(self, read_s=0.0):
        self.read_s = read_s

    def __iter__(self):
        for index in range(400):
            time.sleep(self.read_s)
            yield example(index)


class ShardedStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        yield from map(example, range(worker.id, 400, worker.num_workers) if worker else range(400))


class OwnGenerator(Slow):
    def __init__(self, **options):
        super().__init__(**options)
        self.rng = np.random.default_rng()

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + (self.rng.random() if index == 397 else 0), y


def jitter(x):
    return x + torch.randn(4) + np.random.rand()
