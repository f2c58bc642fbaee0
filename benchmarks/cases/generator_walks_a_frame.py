"""A generator makes each batch with `iterrows`."""

import _parts
import numpy as np
import pandas as pd

CAUSE = "input"
STAGE = None
FUNCTION = "batches"
LINE = "iterrows"


def build(workdir, fixed=False):
    frame = pd.DataFrame(_parts.table(512, 17)[0])

    def batches():
        while True:
            if fixed:
                rows = frame.to_numpy()
            else:
                rows = np.stack([row.to_numpy() for _, row in frame.iterrows()])
            yield rows[:, :16], rows[:, 16:]

    return _parts.fitter(_parts.regressor(0.002), batches(), steps_per_epoch=200)
