"""What the profiler saw inside a few steps. Times and counts are for one batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from uplift_nb._core.measurements import Floats
from uplift_nb._core.source import Source

Phase = Literal["forward", "backward", "optimizer", "fused"]  # the last: XLA hides which
PHASES: tuple[Phase, ...] = ("forward", "backward", "optimizer")
ALL_PHASES: tuple[Phase, ...] = (*PHASES, "fused")
# What an op does: it computes, steers a loop, holds a loop's results, or calls Python.
Role = Literal["work", "control", "loop state", "python"]

# Whose an op is, where it is no layer's.
LOSS, METRICS, OPTIMIZER = "(loss)", "(metrics)", "(optimizer)"
OUTSIDE, FUSED, COLLECTIVES = "(outside layers)", "(fused by XLA)", "(between replicas)"

# What else a stretch of time can hold, beside the phases.
WAIT, COPIES, CPU_OPS, GAPS = "input wait", "copies", "ops on the CPU", "host gaps"


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    parent: int | None = None  # the index of the layer that called it
    source: Source = field(default_factory=Source)  # its code, if that is the user's
    calls: int = 1  # the most in one call of its parent
    shape: tuple[int | None, ...] = ()  # of its first input
    has_weights: bool = False
    is_model: bool = False
    # For a recurrent layer: the settings that rule out its fused kernel.
    unfused_by: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Op:
    name: str
    kind: str
    device: str  # "CPU", "GPU" or "TPU"
    owner: int | str  # the index of a layer, or a word such as `LOSS`
    phase: Phase
    steps_s: Floats  # its time in each captured step
    runs: float
    median_s: float  # of one run
    loop: int | str | None = None  # the owner of the graph's loop that it is in
    is_xla: bool = False
    role: Role = "work"

    @property
    def seconds(self) -> float:
        return float(self.steps_s.mean())


@dataclass(frozen=True)
class Copy:
    direction: str
    runs: float
    seconds: float
    size_bytes: float


@dataclass(frozen=True)
class Capture:
    edges_s: Floats  # where each call began, and where the last one ended
    layers: tuple[Layer, ...]
    ops: tuple[Op, ...]
    # For each phase, and for `WAIT` and the like: rows of a start and an end. They may overlap.
    stretches: Mapping[str, Floats]
    copies: tuple[Copy, ...] = ()
    accelerator: str | None = None
    batches_per_call: int = 1
    source: Source = field(default_factory=Source)  # the step, if that is the user's
    notes: tuple[str, ...] = ()
    framework: str = ""

    @property
    def steps(self) -> int:
        return (len(self.edges_s) - 1) * self.batches_per_call

    @property
    def step_s(self) -> float:
        return float(self.edges_s[-1] - self.edges_s[0]) / self.steps

    @property
    def op_s(self) -> float:
        """Ops that run side by side all count, so this can be more than a step."""
        return sum(op.seconds for op in self.ops)

    def lineage(self, owner: int | str | None) -> Iterator[int]:
        """A layer and those around it, innermost first."""
        while isinstance(owner, int):
            yield owner
            owner = self.layers[owner].parent

    def name_of(self, owner: int | str) -> str:
        """A layer's path. The outermost model is left out of it, if there is only one."""
        if isinstance(owner, str):
            return owner
        path = [self.layers[index] for index in self.lineage(owner)]
        is_alone = sum(layer.parent is None and layer.is_model for layer in self.layers) == 1
        if len(path) > 1 and path[-1].is_model and is_alone:
            path.pop()
        return "/".join(layer.name for layer in reversed(path))

    def covered(self, kinds: Sequence[str], edges_s: Floats) -> Floats:
        """For how long any of these went on between each edge and the next."""
        found = (rows for kind, rows in self.stretches.items() if kind in kinds)
        rows = np.concatenate([np.empty((0, 2)), *found])
        if not len(rows):
            return np.zeros(len(edges_s) - 1)
        rows = rows[np.argsort(rows[:, 0])]
        ends = np.maximum.accumulate(rows[:, 1])
        starts = np.maximum(rows[:, 0], np.append(rows[0, 0], ends[:-1]))
        after = np.cumsum(ends - starts)
        times = np.column_stack([starts, ends]).ravel()
        totals = np.column_stack([after - (ends - starts), after]).ravel()
        between: Floats = np.diff(np.interp(edges_s, times, totals))
        return between

    def split(self) -> dict[str, float]:
        """The parts of a step, as fractions. Where several go on at once, the first one counts."""
        whole = self.edges_s[[0, -1]]
        kinds: list[str] = []
        parts: dict[str, float] = {}
        for name, more in (("ops", ALL_PHASES), *((k, [k]) for k in (CPU_OPS, COPIES, WAIT))):
            kinds += more
            share = float(self.covered(kinds, whole)[0] / (whole[1] - whole[0]))
            parts[name] = max(share - sum(parts.values()), 0.0)
        return parts | {GAPS: max(1 - sum(parts.values()), 0.0)}
