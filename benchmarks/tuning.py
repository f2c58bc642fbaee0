"""Holds `tune` against the best hand-written version of differently broken pipelines.

    python benchmarks/tuning.py [--seconds S] [PIPELINE...]

After each `tune`, one interleaved run of plain `fit` calls or loops, with none of the kit, times
the original, AUTOTUNE everywhere, the tuned dataset, its pasted code and the hand-written version.
Caches are filled first. Names that begin with "case:" need ../shared/cases.
"""

import argparse
import gc
import importlib
import inspect
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from broken_pipelines import PIPELINES, Job, classifier

import uplift_nb
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import autotuned_everywhere

TARGET = 0.9
ROUNDS = 5
CASES = Path(__file__).parents[2] / "shared" / "cases"
AUTOTUNE = tf.data.AUTOTUNE


def shared_case(name: str, by_hand: Callable[[Any, Any], Any]) -> Callable[[Path], Job]:
    def make(folder: Path) -> Job:
        sys.path.insert(0, str(CASES))
        module = importlib.import_module(name)
        names = inspect.getclosurevars(module.build(folder)).nonlocals
        model = names["model"] if "learn" not in names else (lambda batch: names["learn"](*batch))
        return Job(model, names["data"], by_hand(module, names["data"]), vars(module))

    return make


def first(dataset: Any, method: str) -> Any:
    return next(node.original for node in read(dataset).walk() if node.method == method)


HAND_WRITTEN = {
    "generator_rows": lambda case, data: (
        first(data, "from_generator").cache().repeat().batch(256).prefetch(AUTOTUNE)
    ),
    "no_prefetch_custom_loop": lambda case, data: data.cache().prefetch(2),
    "pil_augment": lambda case, data: (
        first(data, "map").cache().map(case.augment, AUTOTUNE).batch(32).prefetch(AUTOTUNE)
    ),
    "tfrecord_parse_filter": lambda case, data: (
        first(data, "TFRecordDataset")
        .map(case.parse_record, AUTOTUNE)
        .filter(case.is_wanted)
        .cache()
        .repeat()
        .batch(250)
        .prefetch(AUTOTUNE)
    ),
}
JOBS = dict(PIPELINES)
if CASES.is_dir():
    JOBS |= {f"case:{name}": shared_case(name, make) for name, make in HAND_WRITTEN.items()}


class Clock(keras.callbacks.Callback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.times = seconds, []

    def tick(self) -> bool:
        self.times.append(time.perf_counter())
        return len(self.times) > 16 and self.times[-1] - self.times[0] > self.seconds

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model.stop_training = self.tick()


def steps_per_s(job: Job, dataset: Any, seconds: float) -> float:
    clock = Clock(np.inf if job.whole_epochs else seconds)
    if job.whole_epochs:
        clock.tick()
    if isinstance(job.model, keras.Model):
        job.model.fit(dataset, callbacks=[clock], verbose=0, shuffle=False)
    else:
        for batch in dataset:
            job.model(batch)
            if clock.tick():
                break
    gc.collect()  # `fit` leaves its iterator at work when it stops early
    return (len(clock.times) - 1) / (clock.times[-1] - clock.times[0])


def fill_caches(dataset: Any) -> None:
    for node in read(dataset).walk():
        if node.method == "cache":
            node.original.reduce(0, lambda count, _: count + 1)


def measure(job: Job, seconds: float) -> tuple[float, dict[str, float], uplift_nb.Tuning]:
    names = {**job.names, "uplift_nb": uplift_nb, "model": job.model, "data": job.original}
    start = time.perf_counter()
    tuning = eval("uplift_nb.tune(model, data)", names)
    took_s = time.perf_counter() - start
    exec(tuning.code, names)
    arms = {
        "original": job.original,
        "AUTOTUNE": build(autotuned_everywhere(read(job.original))),
        "tuned": tuning.dataset,
        "pasted": names.get("tuned_data", names["data"]),
        "by hand": job.by_hand,
    }
    rates: dict[str, list[float]] = {name: [] for name in arms}
    for dataset in arms.values():
        fill_caches(dataset)
    for number in range(ROUNDS):
        slow = ("original", "AUTOTUNE") if number >= 2 else ()  # far from the others, and costly
        for name in random.sample(list(arms), len(arms)):
            if name not in slow:
                rates[name].append(steps_per_s(job, arms[name], seconds))
    shares = {
        name: statistics.median(a / b for a, b in zip(found, rates["by hand"], strict=False))
        for name, found in rates.items()
    }
    return took_s, shares, tuning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="*", default=list(JOBS))
    parser.add_argument("--seconds", type=float, default=0.7, help="of each turn")
    parser.add_argument("--verbose", action="store_true", help="print each tuning")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    classifier((4,)).fit(np.zeros((8, 4)), np.zeros(8), verbose=0)  # Keras's own first start
    columns = ("original", "AUTOTUNE", "tuned", "pasted")
    print(f"{'share of hand-written':30}{''.join(f'{c:>10}' for c in columns)}{'tune took':>11}")
    for name in options.pipelines:
        with tempfile.TemporaryDirectory() as folder:
            took_s, shares, tuning = measure(JOBS[name](Path(folder)), options.seconds)
        row = "".join(f"{shares[column]:10.0%}" for column in columns)
        note = "  miss" if shares["tuned"] < TARGET or took_s > 60 else ""
        print(f"{name:30}{row}{took_s:9.0f} s{note}", flush=True)
        if options.verbose:
            print(tuning, flush=True)


if __name__ == "__main__":
    main()
