"""Loading takes half as long as a step, and asynchronous dispatch hides it."""

import time

import _jax_parts as parts

CAUSE = "compute"
STAGE = None
FUNCTION = None


BATCH = parts.table(4096)  # JAX runs a very small step at once, and waits for it


def batches():
    for _ in range(80):
        time.sleep(0.012)
        yield BATCH


def build(workdir, fixed=False):
    return parts.fitter(parts.jitted(0.025), batches)
