"""What is seen of the code behind a run: in stack samples, in calls, and in the step's graph."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import nan
from typing import Literal

from uplift_nb._core.source import Source

Activity = Literal["input", "step", "validation", "host"]


@dataclass(frozen=True)
class HotLine:
    """A line of the user's at which stack samples found a thread."""

    source: Source  # with no line for samples that show only the function
    within: tuple[Source, ...]  # the user's functions on that stack, each at its first line
    library: str = ""  # the package of the Python function that the line was calling, if any
    callee: str = ""  # that function's name
    samples: int = 0
    is_invariant: bool = False  # in a `__getitem__`, its calls take nothing from the index


@dataclass(frozen=True)
class ModelCalls:
    """All calls of a model's `predict` or `evaluate` from one line."""

    source: Source
    method: Literal["predict", "evaluate"]
    is_single_batch: bool  # so the call is nearly all set-up
    count: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class CodeProfile:
    """Where the user's code was during some stretch of time."""

    lines: tuple[HotLine, ...] = ()
    calls: tuple[ModelCalls, ...] = ()


@dataclass(frozen=True)
class Stall:
    """A run that has made no step for a while."""

    seconds: float
    activity: Activity
    source: Source  # the user's innermost code on the training thread
    elsewhere: Source | None  # the user's code that the framework runs for it on another thread


# A batch that uses less than this part of a table does not need all of it to be updated.
FEW_ROWS = 0.1
# A smaller table is mostly read in every batch anyway.
LARGE_TABLE = 2e6


@dataclass(frozen=True)
class StepPart:
    """Something in the step that is known to be slow, read once from its graph or its layers."""

    kind: Literal[
        "python",
        "loading",  # of the next batch
        "example loop",
        "loop",
        "float16",  # its times are those of a trial layer: in float16, and as `step_s` in float32
        "float64",  # in all of its matrix products and convolutions
        "dense update",
        "unfused rnn",
        "uncompilable",  # a layer for whose sake the whole step runs eagerly
        "string ops",
        "debugging",
        "queued",  # on the device before the step, which then waits for it
        "queued input",
        "eager call",  # of a model, beside a compiled step. Its time is that of starting its ops
        "rival thread",  # which holds the GIL
        "conversion",  # of the step's NumPy arrays to another type
    ]
    source: Source  # a layer has its class as the function
    ops: float = nan  # in one turn of a loop, or that a debugging mode checks
    size: float = nan  # a table's weights, the time steps of a sequence, or the numbers converted
    # What keeps a layer off its fused kernel, or turns a mode on. Or a conversion's two types.
    settings: tuple[str, ...] = ()
    is_eager: bool = False  # each of its ops is started from Python
    wall_s: float = nan  # what a part that is timed takes in each step
    cpu_s: float = nan
    step_s: float = nan  # what the step takes with no work queued before it


def merge_profiles(profiles: Iterable[CodeProfile]) -> CodeProfile:
    samples, counts = Counter[HotLine](), Counter[ModelCalls]()
    seconds: dict[ModelCalls, float] = {}
    for profile in profiles:
        for line in profile.lines:
            samples[replace(line, samples=0)] += line.samples
        for calls in profile.calls:
            key = replace(calls, count=0, seconds=0.0)
            counts[key] += calls.count
            seconds[key] = seconds.get(key, 0.0) + calls.seconds
    return CodeProfile(
        tuple(replace(line, samples=count) for line, count in samples.items()),
        tuple(replace(key, count=count, seconds=seconds[key]) for key, count in counts.items()),
    )
