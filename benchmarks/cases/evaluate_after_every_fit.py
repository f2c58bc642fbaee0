"""Each short `fit` is followed by an `evaluate` on all the data."""

import _parts

CAUSE = "validation"
STAGE = None
FUNCTION = None
LINE = "evaluate"


def build(workdir, fixed=False):
    model, data, everything = _parts.regressor(0.008), _parts.batches(20), _parts.batches(70)

    def train():
        for _ in range(5):
            model.fit(data, shuffle=False, verbose=0)
            model.evaluate(everything.take(4) if fixed else everything, verbose=0)

    return train
