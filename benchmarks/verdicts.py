"""How often experiments are wrong, how often they find a small gain, and how long they take.

    python benchmarks/verdicts.py [--trials N] [--budget S] [--step dense|erratic] [CHECK...]

Each trial is a whole `variants` experiment on a step that computes for about 20 ms.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

import uplift_nb

STEP_S = 0.02
# Works and rests at random, so that it disturbs some turns and not others.
BUSY = """
import random, time
while True:
    until = time.time() + random.expovariate(1)
    while time.time() < until:
        pass
    time.sleep(random.expovariate(3))
"""
SMALL, LARGE = tf.Variable(tf.eye(128)), tf.Variable(tf.eye(512))


# The batch says how much there is to compute, so an arm's true gain is known.
@tf.function
def dense(batch: Any) -> None:
    """A few large ops, as in most models."""
    rows = tf.ones((batch[0], 512))
    LARGE.assign_add(0 * tf.reduce_sum(tf.tanh(tf.tanh(rows @ LARGE) @ LARGE)) * LARGE)


@tf.function
def erratic(batch: Any) -> None:
    """A loop of tiny ops, whose speed swings with how the threads are scheduled."""
    product = SMALL.read_value()
    for _ in tf.range(batch[0]):
        product = tf.tanh(product @ SMALL)
    SMALL.assign_add(0 * product)


STEPS = {"dense": dense, "erratic": erratic}


def work(amount: float) -> Any:
    return tf.data.Dataset.from_tensors(tf.fill((32,), round(amount))).repeat()


def amount_for_one_step(step: Any) -> float:
    def seconds(amount: float) -> float:
        start = time.perf_counter()
        step(tf.fill((32,), round(amount)))
        return time.perf_counter() - start

    amount = 300.0
    for _ in range(3):
        amount *= STEP_S / statistics.median(seconds(amount) for _ in range(15))
    return amount


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY]) as process:
        try:
            yield
        finally:
            process.kill()


def trials(
    step: Any, amount: float, gain: float, count: int, budget_s: float
) -> tuple[Counter[str], str]:
    verdicts, seconds, speedups = Counter[str](), [], []
    for _ in range(count):
        start = time.perf_counter()
        values = {"other": work(amount / gain)}
        result = uplift_nb.experiment(
            "variants", step, work(amount), values=values, budget_s=budget_s
        )
        seconds.append(time.perf_counter() - start)
        other = result.to_frame().loc["other"]
        verdicts[other.verdict] += 1
        speedups.append(other.speedup)
    took = f"{statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s"
    return verdicts, f"median {statistics.median(speedups):.2f}x; took {took}"


# The true gain, whether another process is busy, and the target.
CHECKS = {
    "identical": (1.0, False, "faster or slower in at most 5%"),
    "identical-busy": (1.0, True, "faster or slower in at most 5%"),
    "small-gain": (1.2, False, "faster in at least 90%"),
    "clear-gain": (2.0, False, "at most 10 s"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(CHECKS))
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--budget", type=float, default=60, help="seconds for each trial")
    parser.add_argument("--step", choices=STEPS, default="dense")
    options = parser.parse_args()
    step = STEPS[options.step]
    amount = amount_for_one_step(step)
    for name in options.checks:
        gain, is_busy, target = CHECKS[name]
        with busy_process() if is_busy else contextlib.nullcontext():
            verdicts, figures = trials(step, amount, gain, options.trials, options.budget)
        print(f"{name}: {dict(verdicts)}; {figures} (target: {target})", flush=True)


if __name__ == "__main__":
    main()
