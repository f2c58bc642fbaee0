"""Picks the workers that hold the others back, from each one's mean figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The part of a step by which a worker's own work must exceed the usual.
PROBLEM_SHARE = 0.15
# Less than this is the noise of scheduling.
SHORTEST_EXCESS_S = 3e-3
ALIKE_FACTOR = 1.15


class Straggler(NamedTuple):
    position: int  # in the figures that were given
    excess_s: float  # of its own work over the usual, in each step
    share: float  # that excess, as a part of its step


def usual(local_s: Sequence[float]) -> int | None:
    """The position of the worker that others are held against.

    It is faster than the median, so that half of a cluster can be slow; and in a large cluster it
    is not the fastest, since one fast machine does not make stragglers of the rest.
    """
    known = sorted((s, position) for position, s in enumerate(local_s) if np.isfinite(s))
    return known[(len(known) - 1) // 3][1] if len(known) > 1 else None


def are_inputs_alike(step_s: float, slow_s: float, usual_s: float) -> bool:
    """Takes what the slowest input stage needs for a batch, in a suspect and in a usual worker.

    Of equally slow pipelines, the one that happens to lag waits most, and keeps the others' buffers
    full. It is no straggler.
    """
    return step_s / 2 < slow_s < ALIKE_FACTOR * usual_s


def pick(step_s: Sequence[float], local_s: Sequence[float]) -> list[Straggler]:
    """Worst first. `local_s` is a step less the wait for the others; NaN leaves a worker out."""
    reference = usual(local_s)
    if reference is None:
        return []
    found = []
    for position, (step, local) in enumerate(zip(step_s, local_s, strict=True)):
        excess = float(local - local_s[reference])
        if step > 0 and excess >= SHORTEST_EXCESS_S and excess >= PROBLEM_SHARE * step:
            found.append(Straggler(position, excess, min(excess / step, 1.0)))
    return sorted(found, key=lambda straggler: -straggler.excess_s)
