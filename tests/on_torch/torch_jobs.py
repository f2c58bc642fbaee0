"""Parts for PyTorch's tests. A sleep in the model stands in for the work of a device."""

import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import uplift_nb

WIDTH = 8


class Busy(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        if callable(self.work):
            self.work()
        elif self.work:
            time.sleep(self.work)
        return x


def network(work=0.005):
    """`work` is seconds to sleep, or a function to call."""
    return nn.Sequential(nn.Linear(WIDTH, 8), Busy(work), nn.Linear(8, 1))


def table(batches, size=4, short_by=0, **options):
    rows = torch.rand(batches * size - short_by, WIDTH)
    return DataLoader(TensorDataset(rows, rows[:, :1]), size, **options)


def stepper(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(loader, work=0.005, epochs=1):
    step = stepper(network(work))
    for _ in range(epochs):
        for x, y in loader:
            step(x, y)


class Rows(Dataset):
    def __init__(self, count, read_s=0.0, transform=None):
        self.count, self.read_s, self.transform = count, read_s, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.read_s)  # reading
        row = torch.rand(WIDTH)
        return self.transform(row) if self.transform else row, row[:1]


class Blur:
    def __call__(self, row):
        time.sleep(0.008)  # blurring
        return row


def pad(rows):
    time.sleep(0.03)  # padding
    return torch.utils.data.default_collate(rows)


def connect(worker):
    time.sleep(0.15)  # connecting


def recorded(job, *arguments, **options):
    """Also checks that no probe failed, and that a saved file gets the same verdict."""
    with uplift_nb.record() as recorder:
        job(*arguments, **options)
    recording = recorder.snapshot()
    assert not [r for run in recording._runs for r in run.unavailable.values() if "internal" in r]
    if recording._runs:
        with tempfile.TemporaryDirectory() as folder:
            recording.save(f"{folder}/run")
            loaded = uplift_nb.load(f"{folder}/run")
        assert uplift_nb.diagnose(loaded).to_dict() == uplift_nb.diagnose(recording).to_dict()
    return recording


def only_run(job, *arguments, **options):
    [run] = recorded(job, *arguments, **options)._runs
    return run


def top_finding(cause, job, *arguments, **options):
    report = uplift_nb.diagnose(recorded(job, *arguments, **options))
    assert report.cause == cause, str(report)
    return report.findings[0]


def line_of(finding, module):
    with open(module.__file__) as lines:
        return lines.readlines()[finding.line - 1]
