"""Keras takes its backend once for a process, so the tests in `on_jax/` get one of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_TF_DATA = ("-k", "not tf_data")


@pytest.mark.parametrize(
    ("hides_tensorflow", "selection"),
    [
        pytest.param("1", WITHOUT_TF_DATA, id="quick"),
        pytest.param("1", (*WITHOUT_TF_DATA, "-m", "slow"), id="slow", marks=pytest.mark.slow),
        pytest.param("", ("-k", "tf_data"), id="with TensorFlow", marks=pytest.mark.slow),
    ],
)
def test_keras_on_jax(hides_tensorflow, selection):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [Path(__file__).with_name("on_jax"), *selection]
    settings = {"KERAS_BACKEND": "jax", "HIDE_TENSORFLOW": hides_tensorflow}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
