"""Experiments run Keras's own `fit` on PyTorch. A process has only one backend."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SET_UP = """
import time
import keras, numpy as np, torch, uplift_nb
from torch_learners import bits
from uplift_nb._core import findings

X, Y = np.random.default_rng(0).random((512, 4), "float32"), np.ones((512, 1), "float32")
layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("adam", "mse")

def wait():
    time.sleep(0.06)

class Slow(keras.utils.PyDataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        wait()
        return X[:8], Y[:8]

def read_state():
    variables = model.variables + model.optimizer.variables + model.metrics_variables
    values = [keras.ops.convert_to_numpy(variable).copy() for variable in variables]
    modes = [(layer.training, layer.dtype_policy.name) for layer in model.layers]
    return bits([*values, torch.get_rng_state()]), modes, model.history, model.train_function

def fit(*data, **options):
    with uplift_nb.record():
        model.fit(*data, verbose=0, **options)

def run(name, *job, **options):
    before = read_state()
    arms = uplift_nb.experiment(name, *job, budget_s=15, **options).to_frame()
    assert read_state() == before
    assert "failed" not in set(arms.verdict), arms.note
    return arms
"""

CHECKS = {
    "a loader keeps its own workers": """
fit(Slow())
assert uplift_nb.diagnose().findings[0].line == wait.__code__.co_firstlineno + 1
fit(Slow(workers=2))
assert "GIL" not in uplift_nb.diagnose().findings[0].summary
arms = run("parallelism", values=[1])
assert arms.verdict["workers 1"] == "slower" and arms.step_s["baseline"] < 0.05, arms
""",
    "arrays and tensors": """
for x, y in (X, Y), (torch.from_numpy(X), torch.from_numpy(Y)):
    fit(x, y, batch_size=8)
    assert run("batch-size", values=[128]).verdict["batch 128"] == "faster"
run("synthetic-input")
run("mixed-precision")
assert findings.arguments_for("mixed-precision") == ""
assert findings.arguments_for("xla") is None
""",
    "a list of batches": """
fit(X, Y)
assert run("batch-size", model, [(X[:8], Y[:8])] * 64, values=[128]).speedup["batch 128"] > 2
""",
}


@pytest.mark.parametrize("check", CHECKS)
def test_an_experiment_has_the_job_as_it_trained_and_puts_it_back(check, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SET_UP + CHECKS[check])
    settings = {"KERAS_BACKEND": "torch", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, script], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
