"""Early stopping, a schedule, a CSV log and a progress bar, on a slow model."""

import _parts
import keras

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    callbacks = [
        keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.CSVLogger(str(workdir / "log.csv")),
        keras.callbacks.ModelCheckpoint(str(workdir / "a.weights.h5"), save_weights_only=True),
        keras.callbacks.TerminateOnNaN(),
    ]
    options = {
        "epochs": 4,
        "verbose": 1,
        "validation_split": 0.1,
        "batch_size": 64,
        "shuffle": True,
    }
    return _parts.fitter(
        _parts.regressor(0.015), *_parts.table(4000), callbacks=callbacks, **options
    )
