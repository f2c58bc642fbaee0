"""A loader copies and sorts its whole table at the end of each epoch."""

import _parts
import keras
import numpy as np
import pandas as pd

CAUSE = "input"
STAGE = None
FUNCTION = "Rows"
LINE = "sort_values"


class Rows(keras.utils.PyDataset):
    def __init__(self, by_index):
        super().__init__()
        self.by_index, self.batch = by_index, _parts.table(64)
        self.frame = pd.DataFrame({"key": np.random.default_rng(0).random(1_500_000)})

    def __len__(self):
        return 15

    def __getitem__(self, index):
        return self.batch

    def on_epoch_end(self):
        if not self.by_index:
            self.frame = self.frame.sample(frac=1).sort_values("key")


def build(workdir, fixed=False):
    return _parts.fitter(_parts.regressor(0.008), Rows(fixed), epochs=8)
