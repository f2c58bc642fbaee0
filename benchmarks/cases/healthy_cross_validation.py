"""Three folds each get a new model, and train it for a good while."""

import _parts

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    def train():
        for _ in range(3):
            _parts.regressor(0.02).fit(_parts.batches(50), epochs=2, shuffle=False, verbose=0)

    return train
