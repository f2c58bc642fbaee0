"""What is measured of one run. Seconds, bytes and fractions; NaN means "could not be read"."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from math import nan
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import Device, OutOfMemory, Placement
from uplift_nb._core.hardware import Floats as Floats
from uplift_nb._core.observations import CodeProfile, Stall, StepPart
from uplift_nb._core.outcome import Trial
from uplift_nb._core.risks import StageRisks
from uplift_nb._core.source import Source

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
CompileCause = Literal["first", "shape", "value", "recreated", "recompiled"]
RunKind = Literal["fit", "loop", "evaluate", "predict"]
TRAINING = ("fit", "loop")


@dataclass(frozen=True)
class Steps:
    """One entry per batch. Input wait, compute and host time add up to the duration.

    `closing_s` is a pause after the step while the framework closed an iterator. It strikes at
    random and can last as long as an epoch, so it is kept out of the duration, and of every share.
    `sync_s` is the part of compute that is spent blocked in collectives: the exchange itself, and
    the wait for the other workers. It is NaN where there is no collective, or none was timed.
    """

    start_s: Floats
    duration_s: Floats
    input_wait_s: Floats
    compute_s: Floats
    host_s: Floats
    examples: Floats
    closing_s: Floats
    warmup: Flags
    epoch: Ints
    host_cost: Ints  # the index in `Run.host_costs` of what took most host time, or -1
    sync_s: Floats

    def __len__(self) -> int:
        return len(self.start_s)

    def where(self, mask: Flags | Ints | slice) -> "Steps":
        return Steps(*(getattr(self, column.name)[mask] for column in fields(self)))

    @staticmethod
    def join(parts: "list[Steps]") -> "Steps":
        def column(name: str) -> NDArray[Any]:
            kind = {"warmup": "?", "epoch": "i8", "host_cost": "i8"}.get(name, "f8")
            return np.concatenate([np.empty(0, kind), *(getattr(part, name) for part in parts)])

        return Steps(*(column(item.name) for item in fields(Steps)))


@dataclass(frozen=True)
class StepBins:
    """Rows that each stand for `count` steps, from the one numbered `first`.

    A spike or a warm-up step has a row of its own, and is left out of the stretch around it.
    """

    means: Steps  # but `start_s` and `epoch` are the first step's
    first: Ints
    count: Ints
    longest_s: Floats
    waiting_count: Ints  # how many of the steps waited for input at all
    host_functions: tuple[str, ...]  # what `host_cost` points into

    def total(self, means: Floats) -> float:
        return float(means @ self.count)


@dataclass(frozen=True)
class OldSteps:
    """The steps of a long run that are no longer held. All but `stretches` leaves warm-up out."""

    stretches: StepBins
    class_s: Floats  # durations, rounded
    class_count: Ints
    squares: float  # the sum of the squared durations
    idle_gaps: int
    longest_idle_gap_s: float


@dataclass(frozen=True)
class StageMark:
    """Seconds up to a step, three for each stage: its own, in Python, and Python's CPU time."""

    step: int
    seconds: Floats


@dataclass(frozen=True)
class Stage:
    """One method call of a pipeline as the user wrote it, or a whole loader (`method` is None)."""

    method: str | None
    label: str
    kind: str  # what it does, whatever it is called: "map", "reader", "generator", ...
    source: Source = field(default_factory=Source)  # the function that does its work
    written_at: Source = field(default_factory=Source)  # the line that added it
    consumer: int | None = None  # the index of the stage that it feeds
    framework: str = ""  # the one that runs it; empty for a loader of the user's
    size: float = nan  # its batch or buffer size, or the elements that a repeat repeats
    parallel: bool = False  # the user asked for parallel calls or workers
    fit_starts_workers: bool = False  # so they are asked for there, and not of the loader
    in_processes: bool = False  # those workers are processes
    python: bool = False
    is_debugged: bool = False  # a debugging mode runs its function from Python
    random: bool = False  # its function is seen to draw random numbers
    reads_files: bool = False
    encoded: bool = False  # its elements hold strings, such as file names or records

    elements: float = nan
    element_bytes: float = nan
    per_element_s: float = nan  # own time, summed over threads
    per_batch_s: float = nan  # the same, for all the data of one step
    parallelism: float = nan
    buffer_fill: float = nan
    buffer_bytes: float = nan  # at its fullest
    fused_with: int | None = None  # the index of the first stage that shares this figure
    active_until_s: float = nan
    hides_work: bool = False  # its inner datasets were too short-lived to time
    python_per_batch_s: float = nan
    python_cpu_per_batch_s: float = nan
    busiest_line: int | None = None  # in files that have no `Run.profile`

    risks: StageRisks = field(default_factory=StageRisks)
    arguments: tuple[str, ...] | None = None  # as code: the first one, and then keywords


@dataclass(frozen=True)
class HostCost:
    """Time between steps, after warm-up, and what took it."""

    source: Source
    # "preparing" is code whose result the step takes, in a loop whose fetches are timed.
    kind: Literal["callback", "code", "preparing", "predict", "loader", "restart"]
    seconds: float
    steps: int  # how many steps it was seen in


@dataclass(frozen=True)
class Compile:
    """A call that traced a function, or made XLA compile it."""

    time_s: float
    kind: Literal["trace", "xla"]
    source: Source
    cause: CompileCause
    change: str  # what differed from the call before, in words
    argument: str | None
    call_s: float
    trace_s: float = 0.0
    trains: bool = True  # false for a helper function that runs between steps
    suspected: bool = False  # only the call's length points to it
    framework: str = ""  # the one that compiled, which for a helper need not be the run's
    gave_up: bool = False  # it had too many versions, so further ones run uncompiled


@dataclass(frozen=True)
class Work:
    """A rough count of the arithmetic in one step, read from its graph."""

    matmul_flops: float
    conv_flops: float
    elements: float
    ops: int
    parameters: float
    calls: int = 1  # of a compiled graph. With none, Python starts each op

    def seconds(self, *, on_gpu: bool) -> float:
        """At rates that a modest machine reaches, so it errs toward too long."""
        on_cpu = self.matmul_flops / 20e9 + self.conv_flops / 5e9 + self.elements / 1e9
        return on_cpu / 50 if on_gpu else on_cpu


@dataclass(frozen=True)
class FetchTimes:
    """How long Python took to fetch the batches of one call, whether or not the device waited."""

    shortest_s: float
    median_s: float
    upper_quartile_s: float


@dataclass(frozen=True)
class Eager:
    """A step that runs op by op."""

    ops: float
    overhead_fraction: float  # the part of compute that is Python and dispatch, not arithmetic


@dataclass(frozen=True)
class Setting:
    """Where and when a run took place."""

    unix_s: float = nan  # the wall clock at time 0
    host: str = ""
    processor: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One `fit` call or custom loop, its validation, or one long `evaluate` or `predict` call."""

    kind: RunKind
    source: Source
    steps: Steps
    step_count: int  # above len(steps) where only the latest are held: live, or in a long run
    past: OldSteps | None = None  # the steps before those, except live
    pooled: int = 1  # how many short `fit` calls it stands for
    framework: str = ""  # the one whose steps were watched, by its own name; empty if none was
    is_distributed: bool = False  # a strategy splits its batches over replicas
    step_source: Source = field(default_factory=Source)
    batches_per_call: int = 1
    stages: tuple[Stage, ...] = ()
    stage_marks: tuple[StageMark, ...] = ()
    fetch_times: FetchTimes | None = None  # None where no fetch was timed in Python
    overlaps_input: bool = True  # something prepares batches while the model runs
    buffered_bytes: tuple[Floats, Floats] | None = None  # times, and bytes in all stages' buffers
    host_costs: tuple[HostCost, ...] = ()
    compiles: tuple[Compile, ...] = ()
    work: Work | None = None
    eager: Eager | None = None
    devices: tuple[Device, ...] = ()
    cores: float = nan
    placement: Placement | None = None
    out_of_memory: OutOfMemory | None = None
    validation_steps: int = 0
    validation_s: float = 0.0
    validation: "Run | None" = None  # its steps, with an epoch for each pass
    start_s: float = nan  # of the call, where one was seen. It lies before the first step
    end_s: float = nan
    between_s: float = 0.0  # between the calls that it stands for, if it is pooled
    profile: CodeProfile = field(default_factory=CodeProfile)
    profile_before: CodeProfile = field(default_factory=CodeProfile)  # since the run before
    stall: Stall | None = None  # that it ended in
    compiled_at: Source = field(default_factory=Source)  # the line that compiled its model
    options: tuple[str, ...] = ()  # as "name=value": those that advice might suggest
    step_parts: tuple[StepPart, ...] = ()
    # Mean seconds of a step on its device, for each of "copy", "forward", "backward" and
    # "optimizer" that was timed.
    phases: Mapping[str, float] = field(default_factory=dict)
    is_step_opaque: bool = False  # nothing inside its step was seen
    gil_wait_s: float = nan  # how long a thread waited for the GIL, as a mean of the latest samples
    # The estimated part of the input wait. It is 0 as recorded, and above 0 only in some files of
    # format 1 and in the copy that the rules judge.
    interference_s: float = 0.0
    wait_is_lower_bound: bool = False
    ended_by: str | None = None  # the exception that stopped it
    unavailable: Mapping[str, str] = field(default_factory=dict)  # what is missing, and why
    reason_codes: Mapping[str, str] = field(default_factory=dict)  # a `ReasonCode` for some of it
    trials: tuple[Trial, ...] = ()
    is_simulated: bool = False
    setting: Setting = field(default_factory=Setting)
    worker: Worker | None = None
    is_cut_short: bool = False  # it was read from a file that was never finished

    @property
    def first_step(self) -> int:
        """The number of the first of `steps`."""
        return self.step_count - len(self.steps)

    @property
    def is_partial(self) -> bool:
        """Whether its earlier steps are left out, as in a live view."""
        return bool(self.first_step) and self.past is None

    @property
    def trains(self) -> bool:
        return self.kind in TRAINING

    def devices_of(self, kind: str) -> list[Device]:
        return [device for device in self.devices if device.kind == kind]

    @property
    def has_pydataset_workers(self) -> bool:
        return any(stage.kind == "pydataset" and stage.parallel for stage in self.stages)

    @property
    def uncompilable_layers(self) -> list[Source]:
        return [part.source for part in self.step_parts if part.kind == "uncompilable"]

    def downstream(self, index: int) -> Iterator[Stage]:
        """The stages that this one feeds, nearest first."""
        while (consumer := self.stages[index].consumer) is not None:
            yield self.stages[consumer]
            index = consumer

    def upstream(self, index: int, *, stop_at: str | None = None) -> Iterator[Stage]:
        """The stages that feed this one, nearest first, up to and with one of kind `stop_at`."""
        for source, stage in enumerate(self.stages):
            if stage.consumer == index:
                yield stage
                if stage.kind != stop_at:
                    yield from self.upstream(source, stop_at=stop_at)
