"""An agent copies all weights to its target network through NumPy, after every step."""

import _parts
import keras

CAUSE = "host"
STAGE = None
FUNCTION = "train"
LINE = "set_weights"


def make_network():
    return _parts.regressor(0.002, *(keras.layers.Dense(16) for _ in range(24)))


def build(workdir, fixed=False):
    model, target, (x, y) = make_network(), make_network(), _parts.table(256)

    def train():
        for step in range(200):
            model.train_on_batch(x, y)
            if not fixed or step % 100 == 0:
                target.set_weights(model.get_weights())

    return train
