"""Compares each line's share of a traced call with its share of the same call, untraced.

    python benchmarks/lines.py

Each call is three everyday lines of a loader, of 3 to 20 microseconds each, drawn at random.
"""

import json
import random
import re
from collections import Counter
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from uplift_nb._recorder.tracing import Trace

CALLS, EXAMPLES = 100, 60
LINES = [
    "frame.iloc[index]",
    "[len(word) % 7 for word in words]",
    "sum(len(word) for word in words)",
    "for word in words: lower(word)",
    "for number in range(200): index * number",
    "for _ in range(10): np.asarray(words[:3]).copy()",
    "np.sort(numbers)",
    "np.mean(numbers)",
    "np.pad(numbers, 3)",
    r"re.findall(r'\w+', text)",
    "json.loads(json.dumps(words))",
    "random.sample(words, 20)",
]
NAMES = {
    **{module.__name__: module for module in (json, random, re)},
    "np": np,
    "clock": perf_counter,
    "frame": pd.DataFrame(np.ones((EXAMPLES, 8))).astype({0: "int8"}),
    "numbers": np.random.default_rng(0).random(2000),
    "words": ["word"] * 100,
    "text": "some words here and there " * 8,
    "lower": lambda word: word.lower(),
}


def define(lines: list[str]) -> Any:
    names = dict(NAMES)
    exec(compile("\n    ".join(["def load(index, marks):", *lines]), "loader.py", "exec"), names)
    return names["load"]


def time_untraced(lines: list[str]) -> np.ndarray:
    mark = "marks.append(clock())"
    load, seconds = define([mark, *(each for line in lines for each in (line, mark))]), []
    for index in range(5 * EXAMPLES):
        marks: list[float] = []
        load(index % EXAMPLES, marks)
        seconds.append([after - before for before, after in pairwise(marks)])
    return np.asarray(np.median(seconds, axis=0))


def time_traced(lines: list[str], usual_s: float) -> np.ndarray:
    load, seconds, trace = define(lines), Counter[int](), Trace(60)
    trace.start()
    for index in range(3 * EXAMPLES):
        load(index % EXAMPLES, None)
    for stack, each_s in trace.stop(3 * EXAMPLES * usual_s).items():
        seconds.update({f.f_lineno: each_s for f in stack if f.f_code is load.__code__})
    return np.array([seconds[2 + number] for number in range(len(lines))])


def main() -> None:
    draw, errors = random.Random(0), []
    for _ in range(CALLS):
        lines = draw.sample(LINES, 3)
        true = time_untraced(lines)
        traced = time_traced(lines, true.sum())
        errors.append(100 * np.abs(traced / traced.sum() - true / true.sum()).max())
    median, high, worst = np.quantile(errors, [0.5, 0.9, 1])
    print(f"Points off, in a call's worst line: {median:.0f} (median), {high:.0f} (90%), ", end="")
    print(f"{worst:.0f} (most)")


if __name__ == "__main__":
    main()
