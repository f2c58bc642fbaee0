"""Holds `tune` against a grid search of a DataLoader's settings.

    python benchmarks/loader_tuning.py [JOB...]

After `tune`, a plain loop with none of the kit times whole epochs at each point of the grid. The
three best points, the original and the tuned loader are then timed again, in turns, so that no
point wins by luck. A step sleeps in place of a GPU's work. No job sets a seed.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import uplift_nb

TARGET, LONGEST_S = 0.9, 60
WORKERS, DEPTHS = (0, 1, 2, 4, 8, 16, 32), (2, 8)
FINALISTS, ROUNDS = 3, 5
BATCH = 8


class Records(Dataset):
    """Each waits, as for storage, and then computes. Every `stall_every`-th waits far longer."""

    def __init__(self, batches: int, wait_s: float = 0, work: int = 0, stall_every: int = 0):
        self.count, self.wait_s, self.work = batches * BATCH, wait_s, work
        self.stall_every = stall_every

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        stalls = self.stall_every and index % self.stall_every == 0
        time.sleep(self.wait_s * (100 if stalls else 1))
        return torch.full((32,), sum(range(self.work)) % 7 / 7), index % 10


def connect(worker: int) -> None:
    time.sleep(0.25)


class Job(NamedTuple):
    dataset: Records
    step_s: float
    settings: dict[str, Any]


JOBS = {
    "storage": Job(Records(60, wait_s=0.004), 0.01, {}),
    "network": Job(Records(32, wait_s=0.012), 0.01, {"num_workers": 2}),
    "decoding": Job(Records(60, work=150_000), 0.01, {}),
    "stalls": Job(Records(80, wait_s=0.001, stall_every=80), 0.008, {"num_workers": 1}),
    "short-epochs": Job(
        Records(16, wait_s=0.002), 0.01, {"num_workers": 2, "worker_init_fn": connect}
    ),
    "too-many-workers": Job(Records(40), 0.01, {"num_workers": 16}),
    "healthy": Job(Records(40), 0.02, {}),
}


def make_step(step_s: float) -> Any:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        time.sleep(step_s)

    return step


def time_epoch(step: Any, job: Job, settings: dict[str, Any]) -> float:
    """One after the first, in which persistent workers have started already."""
    loader = DataLoader(job.dataset, BATCH, shuffle=True, **(job.settings | settings))
    if loader.persistent_workers:
        for _ in loader:
            pass
    began = time.perf_counter()
    for batch in loader:
        step(batch)
    return time.perf_counter() - began


def list_grid() -> list[dict[str, Any]]:
    points = itertools.product(WORKERS[1:], DEPTHS, (False, True))
    names = ("num_workers", "prefetch_factor", "persistent_workers")
    return [dict(zip(names, point, strict=True)) for point in [(0, None, False), *points]]


def measure(name: str) -> bool:
    job, step = JOBS[name], make_step(JOBS[name].step_s)
    began = time.perf_counter()
    tuning = uplift_nb.tune(step, DataLoader(job.dataset, BATCH, shuffle=True, **job.settings))
    tune_s = time.perf_counter() - began
    grid = sorted(list_grid(), key=lambda point: time_epoch(step, job, point))
    tuned = {key: getattr(tuning.dataset, key) for key in grid[0]}
    field = [{}, tuned, *grid[:FINALISTS]]
    epochs_s: list[list[float]] = [[] for _ in field]
    for _ in range(ROUNDS):
        for index in random.sample(range(len(field)), len(field)):
            epochs_s[index].append(time_epoch(step, job, field[index]))
    original_s, tuned_s, *others_s = map(statistics.median, epochs_s)
    best_s, best = min(zip(others_s, field[2:], strict=True), key=lambda pair: pair[0])
    cells = [
        name,
        f"{tune_s:.0f} s",
        f"{original_s / tuned_s:.2f}x {tuple(tuned.values())}",
        f"{original_s / best_s:.2f}x {tuple(best.values())}",
        f"{best_s / tuned_s:.0%}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return best_s / tuned_s >= TARGET and tune_s <= LONGEST_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    names = parser.parse_args().jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {min(unknown)!r}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print("Settings are (num_workers, prefetch_factor, persistent_workers).\n")
    print("| Job | `tune` took | Tuned | Best of the grid | Tuned / best |\n|---|---|---|---|---|")
    results = [measure(name) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
