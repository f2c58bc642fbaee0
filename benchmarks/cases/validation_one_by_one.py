"""The held-out data is validated one example at a time."""

import _parts

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    options = {"batch_size": 256, "validation_batch_size": 512 if fixed else 1, "epochs": 3}
    data, held_out = _parts.table(256 * 30), _parts.table(1200)
    return _parts.fitter(_parts.regressor(), *data, validation_data=held_out, **options)
