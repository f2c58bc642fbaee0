"""Times what JAX takes to narrow a step's 64-bit NumPy arrays, on the host and in every call."""

from collections.abc import Iterator
from dataclasses import replace
from time import thread_time
from typing import Any

import jax
import numpy as np

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source
from uplift_nb._recorder.patching import Args

# Fewer numbers than the first are converted in no time. The second are enough to time it.
FEWEST_NUMBERS, MOST_NUMBERS = 200_000, 2_000_000


def time_sample(args: Args, kwargs: dict[str, Any]) -> StepPart | None:
    """Converts a part of the largest array once more."""
    arrays = (leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, np.ndarray))
    wide = [each for each in arrays if jax.dtypes.canonicalize_dtype(each.dtype) != each.dtype]
    if (size := sum(each.size for each in wide)) < FEWEST_NUMBERS:
        return None
    largest = np.asarray(max(wide, key=lambda each: each.size))
    part = largest[: max(len(largest) * MOST_NUMBERS // largest.size, 1)]
    narrow, start = jax.dtypes.canonicalize_dtype(part.dtype), thread_time()
    with np.errstate(all="ignore"):
        part.astype(narrow)
    seconds, types = (thread_time() - start) * size / part.size, (str(part.dtype), str(narrow))
    return StepPart("conversion", Source(), size=size, settings=types, wall_s=seconds)


class ConversionMeter:
    """A sample meets cold memory, so it is held to what the thread computes in a whole step."""

    def __init__(self) -> None:
        self._sample: StepPart | None = None
        self._cpu_s: list[float] = []  # the thread's clock, after each call

    def add_call(self, sample: StepPart) -> None:
        self._sample = self._sample or sample
        if sample is self._sample:
            self._cpu_s.append(thread_time())

    def parts(self, steps: int) -> Iterator[StepPart]:
        if self._sample and len(self._cpu_s) > 1:
            step_s = float(np.median(np.diff(self._cpu_s)))
            yield replace(self._sample, wall_s=min(self._sample.wall_s, step_s))
