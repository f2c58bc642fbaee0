"""What these programs share. Each takes the way to start its workers as its one argument."""

import multiprocessing
import pickle
import random
import sys
from pathlib import Path

import numpy as np


def set_up(seed):
    multiprocessing.set_start_method(sys.argv[1])
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def make_table(rows, width=20, classes=4):
    x = np.random.randn(rows, width).astype("float32")
    return x, x[:, :classes].argmax(axis=1)


def flatten(value):
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten(item)]
    return [value if value is None else np.asarray(value).tobytes()]


def save(**results):
    """Also the next random numbers, which differ if anything else has drawn one."""
    results["random"] = [random.random(), np.random.random()]
    if torch := sys.modules.get("torch"):
        results["random"].append(torch.rand(1))
    Path("results.pickle").write_bytes(pickle.dumps({k: flatten(v) for k, v in results.items()}))
