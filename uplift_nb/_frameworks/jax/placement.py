"""Where JAX has put a model, and what its allocators hold."""

import importlib.util
import os
import sys
from typing import Any

import jax

from uplift_nb._core.hardware import About, Placement
from uplift_nb._recorder.devices import Reading
from uplift_nb._recorder.probes import ModelLocation

_STATISTICS = {
    "memory_bytes": "bytes_in_use",
    "peak_bytes": "peak_bytes_in_use",
    "memory_limit_bytes": "bytes_limit",
}


def locate(state: Any, *, is_float32: bool) -> ModelLocation:
    """`state` is any tree of arrays. With none, the answer is JAX's default device."""
    arrays = [leaf for leaf in jax.tree_util.tree_leaves(state) if isinstance(leaf, jax.Array)]
    local = jax.local_devices()
    holders = {device for array in arrays for device in array.sharding.device_set} or {local[0]}
    used = [n for n, device in enumerate(local) if device in holders and device.platform != "cpu"]
    if not used:
        seen = 0 if local[0].platform == "cpu" else len(local)
        return ModelLocation(
            Placement("JAX", "cpu", seen=seen, obstacle="scope" if seen else obstacle())
        )
    kind = "tpu" if local[0].platform == "tpu" else "gpu"
    grows = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0")
    grows |= os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == "platform" or kind == "tpu"
    # `jax.distributed.initialize` hides cards from JAX and not from CUDA, whose numbers count.
    held = {local[n].local_hardware_id if kind == "gpu" else n: local[n] for n in used}
    placement = Placement("JAX", kind, tuple(held), len(local), None, not grows, is_float32)
    return ModelLocation(placement, lambda: [_allocator(*each) for each in held.items()])


def obstacle() -> Any:
    if jax.config.jax_platforms == "cpu" or os.environ.get("JAX_PLATFORM_NAME") == "cpu":
        return "setting"
    if sys.platform == "win32":
        return "windows"
    has_plugin = importlib.util.find_spec("jax_plugins") or importlib.util.find_spec("libtpu")
    return "libraries" if has_plugin else "build"


def _allocator(number: int, device: Any) -> Reading:
    statistics = device.memory_stats() or {}
    values = {metric: statistics[key] for metric, key in _STATISTICS.items() if key in statistics}
    return Reading(f"allocator:{number}", "allocator", values, About("JAX", number))
