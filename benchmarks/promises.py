"""Sets the whole-run gain that an experiment or `tune` promises beside that of making the change.

    python benchmarks/promises.py [JOB...]

Each job has a process of its own. It trains, is tested, and trains again with the change. A gain is
the ratio of the two times after start-up. Sleeps stand in for storage and for an accelerator.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
import torch

import uplift_nb

sys.path.insert(0, str(Path(__file__).parent / "cases"))
import _parts

STEP_S, TOLERANCE, BUDGET_S = 0.01, 1.3, 25
Train = Callable[[Any], object]
# What trains, its data, and what tests it: that gives the result, and the changed data.
Job = tuple[Train, Any, Callable[[], tuple[uplift_nb.Comparison, Any]]]


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, length: int, workers: int) -> None:
        super().__init__(workers=workers)
        self.length, self.batch = length, _parts.table(64)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.02)
        return self.batch


class Rows(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.002)
        return torch.ones(8)


def read(rows: Any) -> Any:
    time.sleep(0.04)
    return rows


def load(x: Any, y: Any) -> Any:
    return tf.ensure_shape(tf.numpy_function(read, [x], x.dtype), x.shape), y


class SlowStarter:
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Any:
        time.sleep(0.3)
        yield from [torch.ones(self.size, 8) for _ in range(1280 // self.size)]


def fit(calls: int = 1, **options: Any) -> Train:
    model = _parts.regressor(STEP_S)
    return lambda data: [model.fit(data, verbose=0, **options) for _ in range(calls)]


def loop(epochs: int) -> Train:
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(data: Any) -> None:
        for _ in range(epochs):
            for batch in data:
                loss = model(batch).mean()
                time.sleep(STEP_S)
                loss.backward()
                optimizer.step()

    return train


def tuned(train: Train, data: Any) -> Job:
    def test() -> tuple[uplift_nb.Comparison, Any]:
        tuning = uplift_nb.tune(budget_s=BUDGET_S)
        return tuning.comparison, tuning.dataset

    return train, data, test


def tested(name: str, value: Any, train: Train, data: Any, changed: Any) -> Job:
    def test() -> tuple[uplift_nb.Comparison, Any]:
        return uplift_nb.experiment(name, values=[value], budget_s=BUDGET_S), changed

    return train, data, test


def workers(length: int, epochs: int) -> Job:
    return tested("parallelism", 4, fit(epochs=epochs), Batches(length, 1), Batches(length, 4))


def cached(train: Train) -> Job:
    data = _parts.batches(20).map(load)
    return tested("cache", "map(load)", train, data, data.cache())


def larger_batches() -> Job:
    return tested("batch-size", 128, loop(6), SlowStarter(32), SlowStarter(128))


def loader(batches: int) -> Any:
    return torch.utils.data.DataLoader(Rows(16 * batches), 16)


JOBS: dict[str, Callable[[], Job]] = {
    "workers_for_short_epochs": lambda: workers(10, 12),
    "workers_for_long_epochs": lambda: workers(80, 2),
    "cache_for_two_epochs": lambda: cached(fit(epochs=2)),
    "cache_for_six_calls": lambda: cached(fit(calls=6)),
    "batches_of_a_slow_starter": larger_batches,
    "tune_one_epoch": lambda: tuned(fit(), _parts.batches(100).map(load)),
    "tune_short_epochs": lambda: tuned(fit(epochs=20), _parts.batches(5).map(load)),
    "tune_loader_one_epoch": lambda: tuned(loop(1), loader(100)),
    "tune_loader_short_epochs": lambda: tuned(loop(25), loader(4)),
}


def time_training(train: Train, data: Any) -> float:
    with uplift_nb.record():
        train(data)
    seconds = uplift_nb.diagnose().to_dict()["time"]
    return float(seconds["total_s"] - seconds["startup_s"])


def measure(name: str) -> str:
    """A row of a Markdown table."""
    train, data, test = JOBS[name]()
    before_s = time_training(train, data)
    result, changed = test()
    promised = result._whole_gain.speedup if result._whole_gain else 1.0
    measured = before_s / time_training(train, changed)
    verdict = "within 30%" if 1 / TOLERANCE <= promised / measured <= TOLERANCE else "**miss**"
    return f"| `{name}` | {promised:.2f}x | {measured:.2f}x | {verdict} |"


if __name__ == "__main__":
    if len(names := sys.argv[1:] or list(JOBS)) == 1:
        print(measure(names[0]), flush=True)
    else:
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=True, stderr=subprocess.DEVNULL)
