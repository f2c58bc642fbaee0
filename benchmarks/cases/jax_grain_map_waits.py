"""Grain's few threads wait in a map for each example."""

import time

import _jax_parts as parts
import grain

CAUSE = "input"
STAGE = None
FUNCTION = "look_up"
LINE = "time.sleep"


def look_up(example):
    time.sleep(0.003)  # a feature store
    return example


def build(workdir, fixed=False):
    examples = list(zip(*parts.table(1280), strict=True))
    options = grain.ReadOptions(num_threads=32 if fixed else 2)
    data = grain.MapDataset.source(examples).map(look_up).to_iter_dataset(options).batch(16)
    return parts.fitter(parts.jitted(0.005), lambda: data)
