"""Waits for JAX's steps, and puts its arrays back.

An array never changes, but a jitted step can be given its memory (donation), which deletes it. So
every array is copied to the host, and one that was deleted gets its contents back in the same
Python object. All names and containers that hold it are then right again.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge

from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.copies import require_room


def _live_arrays() -> list[Any]:
    """Asking JAX before it has started would start it, and claim an accelerator."""
    if not xla_bridge.backends_are_initialized():
        return []
    return [array for platform in xla_bridge.backends() for array in jax.live_arrays(platform)]


class JaxBackend(Backend):
    """It gives no peak of memory: JAX cannot reset its own, so every later arm would get it."""

    name = "JAX"

    def device_wait(self) -> Callable[[Any], object]:
        # A step need not return what it computes.
        return lambda _: jax.block_until_ready(_live_arrays())

    def has_accelerator(self) -> bool:
        return bool(jax.default_backend() != "cpu")


class ArrayState(FrameworkState):
    def __init__(self, heap: Heap) -> None:
        arrays = [array for array in _live_arrays() if array.is_fully_addressable]
        require_room(sum(array.nbytes for array in arrays), "JAX's arrays")
        self._saved = [(array, np.array(array)) for array in arrays]
        # The array in a `jax.Ref` is the one kind that is changed in place.
        self._mutable = {id(reference._buf) for reference in heap.instances_named("ArrayRefImpl")}

    def restore(self) -> None:
        for array, values in self._saved:
            if array.is_deleted() or id(array) in self._mutable:
                placed = jax.device_put(values, array.sharding, may_alias=False)
                array._replace_with(
                    type(array)(array.aval, array.sharding, placed._arrays, array.committed)
                )
