"""Each round reads its table from disk again before it trains."""

import _parts
import numpy as np

CAUSE = "host"
STAGE = None
FUNCTION = "load_table"
LINE = "loadtxt"


def load_table(path):
    return np.loadtxt(path, "f4", delimiter=",")


def build(workdir, fixed=False):
    path, model = workdir / "table.csv", _parts.regressor(0.004)
    np.savetxt(path, _parts.table(60_000, 17)[0], delimiter=",")
    kept = load_table(path)

    def train():
        for _ in range(8):
            rows = (kept if fixed else load_table(path))[:1500]
            model.fit(rows[:, :16], rows[:, 16:], batch_size=64, verbose=0)

    return train
