"""Asks each installed framework what it would train on, and takes none of that from anyone."""

import importlib.util
import os

from uplift_nb._core.hardware import Placement


def frameworks() -> dict[str, Placement | str]:
    """By name. A string says why there is no answer."""
    found: dict[str, Placement | str] = {}
    for name, ask in (("TensorFlow", _tensorflow), ("JAX", _jax)):
        if importlib.util.find_spec(name.lower()):
            try:
                found[name] = ask()
            except Exception as error:  # whatever a broken installation raises
                found[name] = f"it fails to start ({type(error).__name__}: {error})"
    return found


def _tensorflow() -> Placement:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    from uplift_nb._frameworks.tensorflow.placement import obstacle

    seen = len(tf.config.list_physical_devices("GPU"))
    return Placement("TensorFlow", "gpu" if seen else "cpu", seen=seen, obstacle=obstacle())


def _jax() -> Placement | str:
    from uplift_nb._frameworks.jax.placement import obstacle

    if obstacle() == "libraries":
        return "it has a plugin for an accelerator. It is not started, since that would claim one"
    return Placement("JAX", "cpu", obstacle=obstacle())
