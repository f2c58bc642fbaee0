"""A `PyDataset` pads each text in Python, and then stacks the batch."""

import _parts
import keras
import numpy as np

CAUSE = "input"
STAGE = None
FUNCTION = "Reviews"
LINE = "len(word)"


class Reviews(keras.utils.PyDataset):
    def __init__(self, words):
        super().__init__()
        self.texts = [["word"] * words] * 64

    def __len__(self):
        return 600

    def __getitem__(self, index):
        rows = [[len(word) % 7 for word in text][:16] for text in self.texts]
        x = np.stack([np.asarray(row, "f4") for row in rows])
        return x, np.sort(np.random.rand(64, 1).astype("f4"), axis=0)


def build(workdir, fixed=False):
    return _parts.fitter(_parts.regressor(), Reviews(16 if fixed else 1500))
