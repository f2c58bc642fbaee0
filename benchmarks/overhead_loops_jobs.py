"""The training of `overhead_loops.py`, which imports this in its kernels."""

import itertools
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

BATCH, DEPTH = 32, 3


class TorchLoop:
    def __init__(self, width: int) -> None:
        import torch
        from torch import nn

        torch.set_num_threads(1)  # as on a GPU, where one thread launches all the work
        sizes = itertools.pairwise([32, *[width] * DEPTH])
        hidden = [layer for pair in sizes for layer in (nn.Linear(*pair), nn.ReLU())]
        self.model = nn.Sequential(*hidden, nn.Linear(width, 1))
        self.loss = nn.MSELoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        rows = torch.utils.data.TensorDataset(torch.rand(2**14, 32), torch.rand(2**14, 1))
        self.loader = torch.utils.data.DataLoader(rows, BATCH)

    def train(self, steps: int, mark: Callable[[Any], Any] = nullcontext) -> None:
        """`mark` is for a tool that needs each step to be marked."""
        while steps > 0:
            for x, y in itertools.islice(self.loader, steps):
                with mark(self.model):
                    self.optimizer.zero_grad()
                    self.loss(self.model(x), y).backward()
                    self.optimizer.step()
            steps -= len(self.loader)


class JaxLoop:
    def __init__(self, width: int) -> None:
        import jax

        def loss(params: Any, x: Any, y: Any) -> Any:
            for weights in params[:-1]:
                x = jax.nn.relu(x @ weights)
            return ((x @ params[-1] - y) ** 2).mean()

        def descend(params: Any, x: Any, y: Any) -> Any:
            return jax.tree.map(lambda p, g: p - 1e-3 * g, params, jax.grad(loss)(params, x, y))

        random, shapes = np.random.default_rng(0), itertools.pairwise([32, *[width] * DEPTH, 1])
        self.params = jax.device_put([random.normal(0, s[0] ** -0.5, s) for s in shapes])
        self.step = jax.jit(descend)
        self.batch = random.random((BATCH, 32), "f"), random.random((BATCH, 1), "f")

    def train(self, steps: int) -> None:
        for x, y in (self.batch for _ in range(steps)):
            self.params = self.step(self.params, x, y)
        self.params[0].block_until_ready()


LOOPS = {"torch": TorchLoop, "jax": JaxLoop}


def time_step(loop: Any, steps: int, *mark: Any) -> float:
    loop.train(3, *mark)  # the panel opens here
    start = time.perf_counter()
    loop.train(steps, *mark)
    seconds = time.perf_counter() - start
    loop.train(steps // 20, *mark)  # so that a slower twin does not end with the machine to itself
    return seconds / steps
