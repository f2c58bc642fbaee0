"""The slow job that `uplift-nb demo` runs, and that the wizard offers.

Each module is a plain script that can be pasted into a cell. It has a `model` or a `train_step`,
and `train_data`.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec

from uplift_nb._core.errors import UpliftError

# What each script needs.
_SCRIPTS = {"tf_data": ("tensorflow", "keras"), "pytorch": ("torch",), "on_jax": ("jax", "keras")}


def choose() -> ModuleSpec:
    """The script for a framework that is in use already, or else for one that is installed."""
    for name, needs in sorted(_SCRIPTS.items(), key=lambda item: item[1][0] not in sys.modules):
        if all(map(find_spec, needs)) and (script := find_spec(f"{__name__}.{name}")):
            return script
    raise UpliftError("The example needs PyTorch, TensorFlow or Keras on JAX: pip install torch")
