"""Reads the messages of PyTorch's allocators."""

import re
from math import nan

from uplift_nb._core.hardware import OutOfMemory

_SIZE = r"([\d.]+) (bytes|[KMGT]iB)"
_ON_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
_ON_DEVICE = re.compile(r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory")


def read(message: str) -> OutOfMemory | None:
    """None for another message."""
    on_host = bool(_ON_HOST.search(message))
    if not (on_host or _ON_DEVICE.search(message)):
        return None
    device = re.search(r"GPU (\d+)", message)
    return OutOfMemory(
        0,
        on_host,
        _read_size(rf"[Tt]ried to allocate {_SIZE}", message),
        allocator=int(device[1]) if device else None,
        unused_bytes=_read_size(rf"{_SIZE} is reserved by PyTorch but unallocated", message),
    )


def _read_size(pattern: str, message: str) -> float:
    found = re.search(pattern, message)
    return float(found[1]) * 1024.0 ** "bKMGT".index(found[2][0]) if found else nan
