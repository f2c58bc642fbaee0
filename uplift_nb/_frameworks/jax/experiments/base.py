"""The part of JAX's adapter that experiments ask. Importing it imports no framework."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._experiments.facts import CodeFacts
from uplift_nb._experiments.job import JobModel
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.base import PASS_STEP, Framework
from uplift_nb._frameworks.recorded_job import RecordedJob

_PACKAGES = ("jax", "jaxlib", "flax")


def _is_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and comes_from(value, "jax", "jaxlib") and isinstance(value, jax.Array))


def _is_inert(value: Any) -> bool:
    """Flax's modules and variables are Python objects that training changes."""
    return not comes_from(value, "flax")


def _concatenate(arrays: Sequence[Any]) -> Any:
    return sys.modules["jax"].numpy.concatenate(arrays)


def _stand_in(value: Any) -> Callable[[], Any] | None:
    """Arrays are replaced in every step, so those of a function's loop are gone once it returns.

    Zeros of the same shapes take as long to train, and keep no memory of the device meanwhile.
    """
    jax = sys.modules.get("jax")
    if not (jax and any(map(_is_array, jax.tree.leaves(value)))):
        return None

    def describe(leaf: Any) -> Any:
        if not _is_array(leaf):
            return leaf
        sharding = leaf.sharding if leaf.committed else None
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jax.numpy.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)

    shapes = jax.tree.map(describe, value)
    return lambda: jax.tree.map(fill, shapes)


class JaxExperiments(Framework):
    code_facts = CodeFacts(
        packages=_PACKAGES,
        is_inert=_is_inert,
        is_array=_is_array,
        concatenate=_concatenate,
        stand_in=_stand_in,
        wrapper_attributes=("fun", "func", "args", "keywords"),
        compilers=("jax._src.compil",),
    )
    own_profiler = "Use `jax.profiler.trace(logdir)` around a few steps, and open that in XProf."

    def borrow_model(self, model: Any, data: Any, recorded: RecordedJob | None) -> JobModel | None:
        if comes_from(model, "flax") and not hasattr(model, "__wrapped__"):
            raise UpliftError(f"A Flax module or state alone cannot be trained. {PASS_STEP}")
        return None

    def backend_for(self, step: Reachable) -> Backend | None:
        if not any(comes_from(value, *_PACKAGES, "optax") for _, value in step):
            return None
        from uplift_nb._frameworks.jax.experiments.state import JaxBackend

        return JaxBackend()

    def save_state(self, heap: Heap) -> FrameworkState | None:
        from uplift_nb._frameworks.jax.experiments.state import ArrayState

        return ArrayState(heap)
