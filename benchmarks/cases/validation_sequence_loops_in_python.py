"""The validation `PyDataset` tokenizes in Python."""

import _parts
import keras
import numpy as np

CAUSE = "validation"
STAGE = None
FUNCTION = "HeldOut"
LINE = "len(word)"


class HeldOut(keras.utils.PyDataset):
    def __init__(self, words):
        super().__init__()
        self.texts = [["word"] * words] * 64

    def __len__(self):
        return 150

    def __getitem__(self, index):
        rows = [[len(word) % 7 for word in text][:16] for text in self.texts]
        return np.array(rows, "f4"), np.sort(np.random.rand(64, 1).astype("f4"), axis=0)


def build(workdir, fixed=False):
    held_out = HeldOut(16 if fixed else 5000)
    return _parts.fitter(
        _parts.regressor(0.004), _parts.batches(50), epochs=4, validation_data=held_out
    )
