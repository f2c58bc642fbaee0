"""Where PyTorch has put a model, and what its CUDA allocator holds."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from uplift_nb._core.hardware import About, Placement
from uplift_nb._frameworks.torch.gradients import walk_graph
from uplift_nb._recorder.devices import Reading
from uplift_nb._recorder.probes import ModelLocation

_STATISTICS = {
    "memory_bytes": ("allocated_bytes", "current"),
    "peak_bytes": ("allocated_bytes", "peak"),
    "reserved_bytes": ("reserved_bytes", "current"),
    "stranded_bytes": ("inactive_split_bytes", "current"),
}


def locate_loss(loss: torch.Tensor) -> ModelLocation:
    """Autocast leaves the weights and the loss in float32, but not what lies between them."""
    kinds = {each.dtype for node in walk_graph(loss) for each in node._input_metadata}
    return locate([loss.device], is_float32=kinds == {torch.float32})


def locate(devices: Iterable[torch.device], *, is_float32: bool = False) -> ModelLocation:
    seen = torch.cuda.device_count()
    accelerators = [device for device in devices if device.type != "cpu"]
    if not accelerators:
        return ModelLocation(Placement("PyTorch", "cpu", seen=seen, obstacle=obstacle()))
    numbers = {device.index or 0 for device in accelerators}
    if accelerators[0].type != "cuda":
        kind = "tpu" if accelerators[0].type == "xla" else "gpu"
        return ModelLocation(Placement("PyTorch", kind, tuple(numbers), len(numbers)))
    # A model may be spread over more GPUs than hold its loss.
    used = sorted(numbers | {n for n in range(seen) if torch.cuda.memory_allocated(n)})
    limits = {n: torch.cuda.get_device_properties(n).total_memory for n in used}
    placement = Placement("PyTorch", "gpu", tuple(used), seen, is_float32=is_float32)
    return ModelLocation(placement, lambda: [_read_allocator(*each) for each in limits.items()])


def locate_default() -> ModelLocation | None:
    if not torch.cuda.is_initialized():
        return None
    return locate([torch.device("cuda", torch.cuda.current_device())])


def obstacle() -> Any:
    """Why the model would be on the CPU, if there is a GPU. It starts no CUDA context."""
    if not torch.backends.cuda.is_built():
        return "build"
    if torch.cuda.device_count():
        return "scope"
    return "setting" if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else "libraries"


def _read_allocator(number: int, limit_bytes: float) -> Reading:
    values = {"memory_limit_bytes": limit_bytes}
    if figures := torch.cuda.memory_stats_as_nested_dict(number):
        values |= {name: figures[key]["all"][when] for name, (key, when) in _STATISTICS.items()}
        values["retries"] = figures["num_alloc_retries"]
    return Reading(f"allocator:{number}", "allocator", values, About("PyTorch", number))
