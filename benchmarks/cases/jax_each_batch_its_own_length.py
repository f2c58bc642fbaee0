"""Each batch is padded to its own longest sequence."""

import _jax_parts as parts

CAUSE = "retracing"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    batches = [parts.table(32, 32 if fixed else 8 + index) for index in range(24)]
    return parts.fitter(parts.jitted(0.0), lambda: batches)
