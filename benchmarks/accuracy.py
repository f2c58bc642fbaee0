"""Compares what the input is found to cost with the truth: the same job on in-memory input.

    python benchmarks/accuracy.py [--rounds N] [JOB...]

The truth is 1 - (time on in-memory batches / time on the real input), from interleaved runs.
"""

import argparse
import contextlib
import io
import os
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import uplift_nb
from uplift_nb._core.summary import summarise
from uplift_nb._diagnosis.interference import charge_to_input

Trainer = Callable[[Any], object]

TARGET_POINTS = 5
STEPS = 48
BATCH = (np.ones((64, 256), np.float32), np.ones((64, 1), np.float32))
SPECS = tuple(tf.TensorSpec(part.shape) for part in BATCH)


def in_memory() -> Any:
    return tf.data.Dataset.from_tensors(BATCH).repeat(STEPS)


def python_map(work: Callable[[], object]) -> Any:
    def load(x: Any) -> Any:
        work()
        return x

    def prepare(x: Any, y: Any) -> Any:
        return tf.ensure_shape(tf.numpy_function(load, [x], tf.float32), x.shape), y

    return in_memory().map(prepare).prefetch(1)


def waiting(seconds: float) -> Any:
    return python_map(lambda: time.sleep(seconds))


def computing(terms: int = 600_000) -> Any:
    return python_map(lambda: sum(i * i for i in range(terms)))


def tensorflow_ops() -> Any:
    def prepare(x: Any, y: Any) -> Any:
        return x + 1e-30 * tf.reduce_sum(tf.sort(tf.random.uniform((400_000,)))), y

    return in_memory().map(prepare).prefetch(1)


def generator() -> Any:
    def rows() -> Any:
        for _ in range(STEPS):
            for x, y in zip(*BATCH, strict=True):
                yield np.sort(np.tile(x, 64))[:256], y

    specs = tuple(tf.TensorSpec(spec.shape[1:]) for spec in SPECS)
    return tf.data.Dataset.from_generator(rows, output_signature=specs).batch(64)


class Loader(keras.utils.PyDataset):
    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.03)
        return BATCH


def on_accelerator(x: Any) -> Any:
    """Stands in for a GPU's work: 15 ms in which the step needs no core."""

    def wait() -> Any:
        time.sleep(0.015)
        return np.float32(0)

    with tf.control_dependencies([x]):
        return x + tf.reshape(tf.numpy_function(wait, [], tf.float32), ())


def model(width: int) -> Any:
    """A width of 0 gives a model whose time is spent off the CPU."""
    hidden = [keras.layers.Dense(width, "relu") for _ in range(3 * bool(width))]
    hidden = hidden or [keras.layers.Lambda(on_accelerator, output_shape=(256,))]
    return keras.Sequential([keras.Input((256,)), *hidden, keras.layers.Dense(1)])


def fit(width: int, **options: Any) -> Trainer:
    network = model(width)
    network.compile("sgd", "mse", jit_compile=False, **options)

    def train(data: Any) -> object:
        is_endless = isinstance(data, tf.data.Dataset) and data.cardinality() == -1
        return network.fit(data, steps_per_epoch=STEPS if is_endless else None, shuffle=False)

    return train


def custom_loop(width: int, *, eager: bool = False) -> Trainer:
    network, optimizer = model(width), keras.optimizers.SGD()

    def learn(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(network(x) - y))
        weights = network.trainable_variables
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    step = learn if eager else tf.function(learn)
    return lambda data: [float(step(x, y)) for x, y in data]


# Each takes the model's width, and gives the trainer and its real input.
JOBS: dict[str, Callable[[int], tuple[Trainer, Any]]] = {
    "healthy": lambda width: (fit(width), waiting(0.002)),
    "waiting": lambda width: (fit(width), waiting(0.03)),
    "tensorflow-ops": lambda width: (fit(width), tensorflow_ops()),
    "python": lambda width: (fit(width), computing()),
    "python-endless": lambda width: (fit(width), computing().repeat()),
    "python-light": lambda width: (fit(width), computing(120_000).repeat()),
    "generator": lambda width: (fit(width), generator()),
    "pydataset": lambda width: (fit(width), Loader()),
    "four-per-call": lambda width: (fit(width, steps_per_execution=4), waiting(0.03)),
    "loop-waiting": lambda width: (custom_loop(width), waiting(0.03)),
    "loop-python": lambda width: (custom_loop(width), computing()),
    "loop-eager": lambda width: (custom_loop(width, eager=True), waiting(0.05)),
}
WIDTHS = {"off the CPU": 0, "on the CPU": 768}


def measure(train: Trainer, data: Any) -> tuple[float, float, float]:
    """The mean step time, the share of the wait, and that with what the pipeline slows steps by."""
    with contextlib.redirect_stdout(io.StringIO()), uplift_nb.record() as recorder:
        train(data)
    [run] = recorder.snapshot()._runs
    measured, charged = summarise(run.steps), summarise(charge_to_input(run).steps)
    step_s = measured.total_s / measured.count
    return step_s, measured.input_wait_fraction, charged.input_wait_fraction


def compare(train: Trainer, data: Any, rounds: int) -> tuple[float, float, float]:
    """The wait, the whole cost as it was found, and the true one: medians of the rounds."""
    measure(train, data)
    rows = []
    for _ in range(rounds):
        step_s, *shares = measure(train, data)
        rows.append([*shares, max(1 - measure(train, in_memory())[0] / step_s, 0)])
    wait, found, truth = np.median(rows, axis=0)
    return wait, found, truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{'job':16}{'model':13}{'wait':>6}{'found':>9}{'truth':>7}{'points off':>12}")
    for name in options.jobs:
        for place, width in WIDTHS.items():
            wait, share, truth = compare(*JOBS[name](width), options.rounds)
            off = 100 * (share - truth)
            note = "  miss" if abs(off) > TARGET_POINTS else ""
            print(f"{name:16}{place:13}{wait:6.0%}{share:9.0%}{truth:7.0%}{off:+12.1f}{note}")


if __name__ == "__main__":
    main()
