"""A callback previews twelve examples with a `predict` for each."""

import _parts
import keras

CAUSE = "host"
STAGE = None
FUNCTION = "Gallery"
LINE = ".predict("


class Gallery(keras.callbacks.Callback):
    def __init__(self, together):
        super().__init__()
        self.together, self.examples = together, _parts.table(12)[0]

    def on_epoch_end(self, epoch, logs=None):
        if self.together:
            self.model.predict_on_batch(self.examples)
        else:
            for example in self.examples:
                self.model.predict(example[None], verbose=0)


def build(workdir, fixed=False):
    model = _parts.regressor(0.008)
    return _parts.fitter(model, _parts.batches(30), epochs=5, callbacks=[Gallery(fixed)])
