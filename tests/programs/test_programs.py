"""Programs that know nothing of the kit give the same results with it, and a verdict that holds."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import uplift_nb

SCRIPTS = Path(__file__).parent / "scripts"
CHEAP = ("pair_generator", "plain_tensorflow")
NEEDS = {
    "keras2_augmentation": "tf_keras",
    "keras2_recommender": "tf_keras",
    "rare_fraud": "tensorboard",
}


def run(name, folder):
    """Runs the script as Python would, and returns its names."""
    path, before = SCRIPTS / f"{name}.py", os.getcwd()
    names = {"__name__": "__main__", "__file__": str(path)}
    folder.mkdir()
    os.chdir(folder)
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names


def results(names):
    """Every weight, state of an optimizer or a metric, history and number that it left behind."""
    found = {}
    for name, value in names.items():
        if isinstance(value, type):
            continue
        if isinstance(getattr(value, "history", None), dict):
            found[name] = list(value.history.values())
        elif hasattr(value, "variables"):
            owners = filter(None, [value, getattr(value, "optimizer", None)])
            lists = [o.variables() if callable(o.variables) else o.variables for o in owners]
            found[name] = [v.numpy().tobytes() for variables in lists for v in variables]
        elif isinstance(value, np.ndarray):
            found[name] = value.tobytes()
        elif isinstance(value, list) and all(isinstance(item, float) for item in value):
            found[name] = value
    return found
