"""Measures what watching costs on a real GPU, in a real kernel with the live panel on.

    python benchmarks/gpu/overhead.py torch|jax JOB [--rounds N] [--epochs N]

Two kernels cannot share a GPU without slowing each other, so one takes turns in shuffled order.
"""

import argparse
import random
import sys
from pathlib import Path

from jupyter_client.manager import start_new_kernel

sys.path.insert(1, str(Path(__file__).parents[1]))
from kernels import Kernel, describe_change

ARMS = {"kit": "on", "off": "off", "off again": "off"}
# The panel opens in the first epoch.
TURN = "train(1); start = time.perf_counter(); train({}); seconds = time.perf_counter() - start"


def race(kernel: Kernel, rounds: int, epochs: int) -> None:
    times: dict[str, list[float]] = {arm: [] for arm in ARMS}
    for _ in range(rounds):
        for arm in random.sample(list(ARMS), len(ARMS)):
            kernel.run(f"%uplift {ARMS[arm]}")
            times[arm].append(kernel.run(TURN.format(epochs), "seconds"))
    for arm in ("kit", "off again"):
        print(f"  {arm:12}{describe_change(list(zip(times[arm], times['off'], strict=True)))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("job")
    parser.add_argument("--rounds", type=int, default=10, help="an even number")
    parser.add_argument("--epochs", type=int, default=2, help="in each turn")
    options = parser.parse_args()
    manager, client = start_new_kernel(cwd=Path(__file__).parent)
    try:
        kernel = Kernel(manager, client)
        kernel.run(f"%load_ext uplift_nb\nimport time, {options.framework}_jobs as jobs")
        kernel.run(f"train = jobs.{options.job}(False); train(1)")
        race(kernel, options.rounds, options.epochs)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
