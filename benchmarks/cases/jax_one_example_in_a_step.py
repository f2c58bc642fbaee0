"""Each step trains on two examples."""

import _jax_parts as parts

CAUSE = "small_batch"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    size, (x, y) = 256 if fixed else 2, parts.table(20_000)
    batches = [(x[n : n + size], y[n : n + size]) for n in range(0, len(x) - size, size)]
    return parts.fitter(parts.jitted(0.0), lambda: batches)
