"""A generator reads each batch from a slow drive."""

import time

import _jax_parts as parts

CAUSE = "input"
STAGE = None
FUNCTION = "read_batches"
LINE = "time.sleep"


def read_batches(seconds):
    for _ in range(80):
        batch = parts.table(64)
        time.sleep(seconds)  # the drive
        yield batch


def build(workdir, fixed=False):
    return parts.fitter(parts.jitted(0.005), lambda: read_batches(0.0 if fixed else 0.025))
