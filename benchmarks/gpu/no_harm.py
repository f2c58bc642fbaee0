"""Checks on a real GPU that neither watching nor an experiment changes what a model learns.

    python benchmarks/gpu/no_harm.py torch|jax

A job trains twice from the same seed. Only the second time is it recorded, and put through
experiments between two epochs. Both must end with the same bits.
"""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import uplift_nb

# Both frameworks otherwise pick kernels whose sums depend on the order of their threads.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
EXPERIMENTS = "synthetic-input", "batch-size", "prefetch"
BUDGET_S = 4
# One function trains for an epoch, and the other gives the state's arrays.
Job = tuple[Callable[[], None], Callable[[], list[Any]]]


def build_torch() -> Job:
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Linear(100, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, growth_interval=50)
    rows = TensorDataset(torch.rand(25600, 100), torch.arange(25600) % 10)
    loader = DataLoader(rows, 64, shuffle=True, pin_memory=device == "cuda")

    def train() -> None:
        for x, y in loader:
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            optimizer.zero_grad()
            with torch.autocast(device):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return train, lambda: [each.cpu().numpy() for each in model.state_dict().values()]


def build_jax() -> Job:
    import jax
    import optax

    random, optimizer = np.random.default_rng(0), optax.adam(1e-3)
    batches = [(random.random((64, 100), "float32"), np.arange(64) % 10) for _ in range(2000)]
    weights = jax.device_put([random.normal(0, 0.1, shape) for shape in [(100, 256), (256, 10)]])
    state = {"weights": weights, "moments": optimizer.init(weights), "key": jax.random.PRNGKey(0)}

    def measure_loss(weights: Any, key: Any, x: Any, y: Any) -> Any:
        hidden = jax.nn.relu(x @ weights[0]) * jax.random.bernoulli(key, 0.5, (len(x), 256))
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights[1], y).mean()

    def descend(state: Any, x: Any, y: Any) -> Any:
        key, drawn = jax.random.split(state["key"])
        gradients = jax.grad(measure_loss)(state["weights"], drawn, x, y)
        updates, moments = optimizer.update(gradients, state["moments"])
        weights = optax.apply_updates(state["weights"], updates)
        return {"weights": weights, "moments": moments, "key": key}

    step = jax.jit(descend, donate_argnums=0)

    def train() -> None:
        nonlocal state
        for x, y in batches:
            state = step(state, x, y)

    return train, lambda: [np.array(leaf) for leaf in jax.tree.leaves(state)]


def learn(build: Callable[[], Job], *, is_watched: bool) -> list[bytes]:
    train, read_state = build()
    if is_watched:
        with uplift_nb.record():
            train()
        for name in EXPERIMENTS:
            print(uplift_nb.experiment(name, budget_s=BUDGET_S), end="\n\n")
    else:
        train()
    train()
    return [array.tobytes() for array in read_state()]


def main() -> int:
    jobs = {"torch": build_torch, "jax": build_jax}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=jobs)
    build = jobs[parser.parse_args().framework]
    is_same = learn(build, is_watched=False) == learn(build, is_watched=True)
    print("ok   the weights are identical" if is_same else "FAIL the weights differ")
    return not is_same


if __name__ == "__main__":
    sys.exit(main())
