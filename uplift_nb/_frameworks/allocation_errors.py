"""Reads the out-of-memory messages of the allocators that TensorFlow and JAX share."""

import re
from math import nan

import numpy as np

from uplift_nb._core.hardware import OutOfMemory

# The last is all that TensorFlow says when a copy to the device finds no room.
_SAYS_SO = re.compile(
    r"OOM when|[Oo]ut of memory|(?:[Ff]ailed|Attempting) to allocate|Dst tensor is not initialized"
)
# The second is how XLA says it on a CPU, and only there.
_ON_HOST = re.compile(r"by allocator \w*(cpu|host)|Out of memory allocating")
_TENSOR = re.compile(r"shape ?\[([\d, ]*)\] and type (\w+)")
_AMOUNT = re.compile(r"(?:allocat\w+(?: request for)?|Used) ([\d.]+) ?([KMGTP]?)(?:i?B|bytes|\b)")
_ITEM_BYTES = {"float": 4, "half": 2, "bfloat16": 2, "double": 8, "bool": 1}


def read(message: str) -> OutOfMemory | None:
    """None for another message: the same errors also stand for a full disk or too many files."""
    if not _SAYS_SO.search(message):
        return None
    on_host = bool(_ON_HOST.search(message))
    if tensor := _TENSOR.search(message):
        shape = tuple(map(int, re.findall(r"\d+", tensor[1])))
        bits = re.search(r"\d+$", tensor[2])
        item_bytes = _ITEM_BYTES.get(tensor[2], int(bits[0]) / 8 if bits else nan)
        size = float(np.prod(shape, dtype=float)) * item_bytes
        return OutOfMemory(0, on_host, size, f"{tensor[2]} {shape}")
    if amount := _AMOUNT.search(message):
        size = float(amount[1].rstrip(".")) * 1024 ** " KMGTP".index(amount[2] or " ")
        return OutOfMemory(0, on_host, size)
    return OutOfMemory(0, on_host)
