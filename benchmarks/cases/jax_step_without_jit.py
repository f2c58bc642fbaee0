"""The step is not jitted."""

import _jax_parts as parts
import jax

CAUSE = "eager"
STAGE = None
FUNCTION = "update"


def build(workdir, fixed=False):
    batches = [parts.table(256)] * 60
    return parts.fitter(jax.jit(parts.update) if fixed else parts.update, lambda: batches)
