"""Loading takes half as long as a step, and asynchronous dispatch hides it.

In some processes, with or without the kit, JAX waits for every step on a CPU. The job then takes
3.3 s and not 2.3, and `input` is the right verdict.
"""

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
