"""Reads an out-of-memory error of TensorFlow's, JAX's or Python's."""

import re
from math import nan

import numpy as np

from uplift_nb._core.hardware import OutOfMemory

_OF_JAX = ("XlaRuntimeError", "JaxRuntimeError")
_CLASSES = ("ResourceExhaustedError", "InternalError", *_OF_JAX)
# The last is all that TensorFlow says when a copy to the device finds no room.
_SAYS_SO = re.compile(
    r"OOM when|[Oo]ut of memory|(?:[Ff]ailed|Attempting) to allocate|Dst tensor is not initialized"
)
# The second is how XLA says it on a CPU, and only there.
_ON_HOST = re.compile(r"by allocator \w*(cpu|host)|Out of memory allocating")
_TENSOR = re.compile(r"shape ?\[([\d, ]*)\] and type (\w+)")
_AMOUNT = re.compile(r"(?:allocat\w+(?: request for)?|Used) ([\d.]+) ?([KMGTP]?)(?:i?B|bytes|\b)")
_ITEM_BYTES = {"float": 4, "half": 2, "bfloat16": 2, "double": 8, "bool": 1}


def is_one(error: BaseException | None) -> bool:
    """The same classes also stand for a full disk, or too many open files."""
    if type(error).__name__ in _CLASSES:
        return bool(_SAYS_SO.search(str(error)))
    return isinstance(error, MemoryError)


def read(error: BaseException, steps: int, *, on_cpu: bool) -> OutOfMemory:
    message = str(error)
    # Beside JAX, TensorFlow's being on the CPU says nothing.
    on_host = on_cpu and type(error).__name__ not in _OF_JAX
    on_host |= isinstance(error, MemoryError) or bool(_ON_HOST.search(message))
    place = re.search(r"device:GPU:(\d+) (?:by allocator|in order to)", message)
    number = int(place[1]) if place else None
    if tensor := _TENSOR.search(message):
        shape = tuple(map(int, re.findall(r"\d+", tensor[1])))
        bits = re.search(r"\d+$", tensor[2])
        item_bytes = _ITEM_BYTES.get(tensor[2], int(bits[0]) / 8 if bits else nan)
        size = float(np.prod(shape, dtype=float)) * item_bytes
        return OutOfMemory(steps, on_host, size, f"{tensor[2]} {shape}", number)
    if amount := _AMOUNT.search(message):
        size = float(amount[1].rstrip(".")) * 1024 ** " KMGTP".index(amount[2] or " ")
        return OutOfMemory(steps, on_host, size, "", number)
    return OutOfMemory(steps, on_host, allocator=number)
