"""Adam updates every row of a large table in each step."""

import _parts
import keras
import numpy as np

CAUSE = "compute"
STAGE = None
FUNCTION = "Embedding"


def build(workdir, fixed=False):
    rows = 4_000 if fixed else 200_000
    model = _parts.regressor(0, keras.layers.Embedding(rows, 64), shape=(4,))
    ids = np.random.default_rng(0).integers(0, rows, (256 * 30, 4))
    return _parts.fitter(model, ids, _parts.table(len(ids))[1], batch_size=256)
