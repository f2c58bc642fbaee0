"""A loop calls `fit` once for each epoch, and looks at one prediction."""

import _parts

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, data = _parts.regressor(0.015), _parts.batches(50)

    def train():
        for _ in range(4):
            model.fit(data, shuffle=False, verbose=0)
            model.predict(_parts.table(4)[0], verbose=0)

    return train
