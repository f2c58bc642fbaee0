"""Keras trains on a DataLoader in an experiment, on each backend. A process has only one."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import keras, numpy as np, uplift_nb
from torch.utils.data import DataLoader
from torch_learners import Slow, bits
from uplift_nb._core import findings

layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("adam", "mse")

def read_state():
    variables = model.variables + model.optimizer.variables + model.metrics_variables
    return bits([keras.ops.convert_to_numpy(variable).copy() for variable in variables])

with uplift_nb.record():
    model.fit(DataLoader(Slow(160, read_s=0.005), 8), verbose=0, shuffle=False)
before = read_state()
assert findings.arguments_for("synthetic-input") == ""
assert findings.arguments_for("mixed-precision") is None
assert uplift_nb.experiment("synthetic-input", budget_s=10).to_frame().speedup["synthetic"] > 1.5
assert read_state() == before
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"])
def test_the_suggested_experiment_runs_and_puts_the_model_back(backend, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM)
    settings = {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, script], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
