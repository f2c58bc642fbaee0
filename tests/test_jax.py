"""Keras takes its backend once for a process, so the tests in `on_jax/` get one of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("tensorflow", ["without", pytest.param("with", marks=pytest.mark.slow)])
def test_keras_on_jax(tensorflow):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    folder = Path(__file__).with_name("on_jax")
    command += (
        [folder / "test_tf_data.py"] if tensorflow == "with" else [folder, "-k", "not tf_data"]
    )
    settings = {"KERAS_BACKEND": "jax", "HIDE_TENSORFLOW": "1" if tensorflow == "without" else ""}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
