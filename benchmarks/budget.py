"""Holds `tune` to its budget on pipelines of very many stages.

python benchmarks/budget.py [--maps N] [--budget SECONDS]
"""

import argparse
import os
import time
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf
from broken_pipelines import classifier, from_store, rows

import uplift_nb

TARGET = 1.2


def add_one(x: Any, y: Any) -> Any:
    return x + 1, y


def in_python(x: Any, y: Any) -> Any:
    return from_store(1e-5, x), y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maps", type=int, default=100)
    parser.add_argument("--budget", type=float, nargs="+", default=[5, 20])
    options = parser.parse_args()
    print(f"{'maps':12}{'budget':>8}{'took':>8}{'ratio':>7}  result")
    for function in (add_one, in_python):
        data = tf.data.Dataset.from_tensor_slices(rows(2048))
        for _ in range(options.maps):
            data = data.map(function)
        for budget_s in options.budget:
            model, start = classifier((16,)), time.perf_counter()
            tuning = uplift_nb.tune(model, data.batch(16), budget_s=budget_s)
            took_s = time.perf_counter() - start
            note = "  miss" if took_s > TARGET * budget_s else ""
            figures = f"{budget_s:6.0f} s{took_s:6.1f} s{took_s / budget_s:7.2f}"
            print(
                f"{function.__name__:12}{figures}  {str(tuning).splitlines()[0]}{note}", flush=True
            )


if __name__ == "__main__":
    main()
