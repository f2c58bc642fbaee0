"""Run these with KERAS_BACKEND=jax, as `test_jax.py` does."""

import importlib.util
import os
import sys

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
if os.environ.get("HIDE_TENSORFLOW"):
    sys.modules["tensorflow"] = None

if os.environ.get("KERAS_BACKEND") != "jax":
    collect_ignore_glob = ["test_*.py"]
elif not importlib.util.find_spec("tensorflow"):
    collect_ignore = ["test_tf_data.py"]
