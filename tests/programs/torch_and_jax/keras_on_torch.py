"""Keras fits on the PyTorch backend, from a DataLoader."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import torch
from _common import make_table, save, set_up
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    import keras
    from keras import layers

    set_up(8)
    keras.utils.set_random_seed(8)
    rows = TensorDataset(*map(torch.from_numpy, make_table(32 * 50)))
    loader = DataLoader(rows, 32, shuffle=True, num_workers=1, persistent_workers=True)
    hidden = [layers.Dense(128, "relu"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((20,)), *hidden, layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(loader, epochs=2, validation_data=make_table(160), verbose=2)
    state = [variable.numpy() for variable in model.optimizer.variables]
    save(weights=model.get_weights(), optimizer=state, losses=history.history)
