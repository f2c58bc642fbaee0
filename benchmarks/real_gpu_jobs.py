"""The same convolutional network in each framework, for `real_gpu.py`.

`train` pauses as it loads each batch, and returns when the GPU has finished. `peak_bytes` is the
allocator's own figure, or None where there is none.
"""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

BATCH, LAYERS = 64, 6


def make_batch(*shape: int) -> tuple[Any, Any]:
    return np.ones((BATCH, *shape), np.float32), np.ones((BATCH, 1), np.float32)


def load(batch: Any, steps: int, pause_s: float) -> Iterator[Any]:
    for _ in range(steps):
        time.sleep(pause_s)
        yield batch


class KerasJob:
    def __init__(self, width: int) -> None:
        import keras
        from keras import layers

        shape = width // 4, width // 4, 3
        body = [layers.Conv2D(width, 3, padding="same", activation="relu") for _ in range(LAYERS)]
        head = [layers.GlobalAveragePooling2D(), layers.Dense(1)]
        self.model, self.batch = (
            keras.Sequential([keras.Input(shape), *body, *head]),
            make_batch(*shape),
        )
        self.model.compile("sgd", "mse")

    def train(self, steps: int, pause_s: float) -> None:
        import keras

        batch = self.batch

        class Pictures(keras.utils.PyDataset):
            def __len__(self) -> int:
                return steps

            def __getitem__(self, index: int) -> Any:
                time.sleep(pause_s)
                return batch

        self.model.fit(Pictures(), verbose=0)

    def peak_bytes(self) -> int | None:
        return None


class TorchJob:
    def __init__(self, width: int) -> None:
        import torch
        from torch import nn

        self.has_gpu = torch.cuda.is_available()
        self.device = "cuda" if self.has_gpu else "cpu"
        sizes = itertools.pairwise([3, *[width] * LAYERS])
        body = [part for pair in sizes for part in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1)]
        self.model = nn.Sequential(*body, *head).to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        self.batch = make_batch(3, width // 4, width // 4)

    def train(self, steps: int, pause_s: float) -> None:
        import torch

        batch = self.batch

        class Pictures(torch.utils.data.IterableDataset):
            def __iter__(self) -> Iterator[Any]:
                return load(batch, steps, pause_s)

        # The copies do not block, so that steps queue up on the GPU.
        for pair in torch.utils.data.DataLoader(Pictures(), None, pin_memory=self.has_gpu):
            x, y = (part.to(self.device, non_blocking=True) for part in pair)
            loss = torch.nn.functional.mse_loss(self.model(x), y)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        loss.item()

    def peak_bytes(self) -> int | None:
        import torch

        return torch.cuda.max_memory_allocated() if self.has_gpu else None


class JaxJob:
    def __init__(self, width: int) -> None:
        import jax

        def loss(kernels: Any, x: Any, y: Any) -> Any:
            for kernel in kernels:
                x = jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME"))
            return ((x.mean(axis=(1, 2, 3)) - y[:, 0]) ** 2).mean()

        def descend(kernels: Any, x: Any, y: Any) -> Any:
            return jax.tree.map(lambda k, g: k - 1e-3 * g, kernels, jax.grad(loss)(kernels, x, y))

        random, inputs = np.random.default_rng(0), [3, *[width] * (LAYERS - 1)]
        kernels = [random.normal(0, (9 * n) ** -0.5, (width, n, 3, 3)) for n in inputs]
        self.kernels, self.step = jax.device_put(kernels), jax.jit(descend)
        self.batch = make_batch(3, width // 4, width // 4)

    def train(self, steps: int, pause_s: float) -> None:
        for x, y in load(self.batch, steps, pause_s):
            self.kernels = self.step(self.kernels, x, y)
        self.kernels[0].block_until_ready()

    def peak_bytes(self) -> int | None:
        return (self.kernels[0].device.memory_stats() or {}).get("peak_bytes_in_use")


JOBS = {"keras": KerasJob, "torch": TorchJob, "jax": JaxJob}
