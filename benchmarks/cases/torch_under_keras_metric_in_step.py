"""Keras trains on PyTorch, with a metric that calls scikit-learn in every step."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import torch
from sklearn.metrics import roc_auc_score

CAUSE = "host"
STAGE = None
FUNCTION = "area_under_curve"
LINE = "roc_auc_score"


def area_under_curve(labels, scores):
    area = roc_auc_score(labels.numpy(), scores.detach().numpy())
    return torch.tensor(area, dtype=torch.float32)


def build(workdir, fixed=False):
    rows = np.random.default_rng(0).random((256 * 150, 16), "f4")
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(8, "sigmoid")])
    model.compile("sgd", "binary_crossentropy", metrics=[] if fixed else [area_under_curve])
    batches = [(x, x[:, :8].round()) for x in np.split(rows, 150)]
    return lambda: model.fit((batch for batch in batches), verbose=0)
