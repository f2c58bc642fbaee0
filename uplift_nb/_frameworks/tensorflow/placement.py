"""Where TensorFlow has put a model, and what its allocators hold."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context

from uplift_nb._core.hardware import About, Placement
from uplift_nb._frameworks.tensorflow.graph_facts import PRODUCTS, nodes_in
from uplift_nb._recorder.devices import Reading
from uplift_nb._recorder.probes import ModelLocation


def locate(variables: Iterable[Any], *, is_float32: bool = False) -> ModelLocation | None:
    """With no variables, the model is taken to be where TensorFlow puts things unless told."""
    if not context.context()._initialized:
        return None  # listing devices would fix their settings before the user has made them
    kind = "TPU" if tf.config.list_logical_devices("TPU") else "GPU"
    logical = tf.config.list_logical_devices(kind)
    places = [tf.DeviceSpec.from_string(part.device) for v in variables for part in _parts(v)]
    numbers = {place.device_index for place in places if place.device_type == kind}
    numbers = numbers if places or not logical else {0}
    if not numbers:
        return ModelLocation(Placement("TensorFlow", "cpu", seen=len(logical), obstacle=obstacle()))
    if kind == "TPU":
        return ModelLocation(Placement("TensorFlow", "tpu", tuple(sorted(numbers)), len(logical)))

    cards = tf.config.get_visible_devices("GPU")
    splits = [tf.config.get_logical_device_configuration(card) for card in cards]
    ordinals = [
        int(card.name.rpartition(":")[2])
        for card, split in zip(cards, splits, strict=True)
        for _ in split or [card]
    ]
    grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true" or any(
        split or tf.config.experimental.get_memory_growth(card)
        for card, split in zip(cards, splits, strict=True)
    )
    used = tuple(sorted({ordinals[number] for number in numbers}))
    placement = Placement("TensorFlow", "gpu", used, len(cards), None, not grows, is_float32)
    limits = _memory_limits()
    held = [(n, ordinals[n], limits.get(logical[n].name, nan)) for n in sorted(numbers)]
    return ModelLocation(placement, lambda: [_allocator(*each) for each in held])


def obstacle() -> Any:
    """Why the model would be on the CPU, if there is an accelerator."""
    for kind in ("GPU", "TPU"):
        if tf.config.get_visible_devices(kind):
            return "scope"
        if tf.config.list_physical_devices(kind):
            return "setting"
    if sys.platform == "win32":
        return "windows"
    return "libraries" if tf.test.is_built_with_gpu_support() else "build"


def locate_graph(graph: Any) -> ModelLocation | None:
    types = {
        getattr(node, "node_def", node).attr["T"].type
        for kind, _, node in nodes_in(graph)
        if kind.startswith(PRODUCTS)
    }
    return locate(graph.variables, is_float32=types == {tf.float32.as_datatype_enum})


def _parts(variable: Any) -> Any:
    """Keras wraps a variable, and a strategy keeps one copy on each device."""
    variable = getattr(variable, "_value", variable)
    return [] if variable is None else getattr(variable, "_values", [variable])


def _memory_limits() -> dict[str, float]:
    """`device_lib.list_local_devices` gives them too, but sets every device up a second time."""
    with suppress(AttributeError, TypeError):
        devices = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
        try:
            return {
                "/" + pywrap_tfe.TF_DeviceListName(devices, n).rpartition("/")[2]: float(
                    pywrap_tf_session.TF_DeviceListMemoryBytes(devices, n)
                )
                for n in range(pywrap_tfe.TF_DeviceListCount(devices))
            }
        finally:
            pywrap_tfe.TF_DeleteDeviceList(devices)
    return {}


def _allocator(number: int, ordinal: int, limit_bytes: float) -> Reading:
    values = {"memory_limit_bytes": limit_bytes}
    with suppress(ValueError, tf.errors.OpError):  # not every allocator keeps count
        info = tf.config.experimental.get_memory_info(f"GPU:{number}")
        values |= {"memory_bytes": info["current"], "peak_bytes": info["peak"]}
    return Reading(f"allocator:{number}", "allocator", values, About("TensorFlow", ordinal))
