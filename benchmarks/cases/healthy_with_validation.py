"""A fifth of the data is held out, and validated after each epoch."""

import _parts

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    options = {"batch_size": 64, "validation_split": 0.2, "epochs": 4}
    return _parts.fitter(_parts.regressor(0.015), *_parts.table(64 * 50), **options)
