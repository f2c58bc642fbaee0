"""Forecasts a temperature from windows over a series of measurements."""

import keras
import numpy as np
import pandas as pd

keras.utils.set_random_seed(5)

hours = np.arange(6500)
frame = pd.DataFrame({"heat": np.sin(hours / 24), "wind": np.random.random(len(hours))})
values = ((frame - frame.mean()) / frame.std()).to_numpy("float32")


def windows(start, end):
    return keras.utils.timeseries_dataset_from_array(
        values[:-25],
        values[25:, 0],
        sequence_length=24,
        batch_size=384,
        shuffle=True,
        seed=1,
        start_index=start,
        end_index=end,
    )


model = keras.Sequential([keras.Input((24, 2)), keras.layers.Flatten(), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
history = model.fit(windows(0, 6000), validation_data=windows(6000, None), epochs=2)
