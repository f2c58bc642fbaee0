"""What an experiment is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from time import perf_counter
from typing import NamedTuple, Protocol

from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments.conclusion import fastest

BASELINE = "baseline"
TIMED_STEPS = 4  # the fewest in a turn, unless they are slow

Clock = Callable[[], float]  # in seconds


class Budget:
    def __init__(self, seconds: float, clock: Clock = perf_counter) -> None:
        self.seconds = seconds
        self.clock = clock
        self._end = clock() + seconds

    def keep_back(self, seconds: float) -> None:
        """For work that may begin at the last moment, and cannot be cut short."""
        self._end -= seconds

    @property
    def left_s(self) -> float:
        return max(self._end - self.clock(), 0.0)


@dataclass(frozen=True)
class StopRule:
    """A turn lasts at least this long and this many steps, unless `must_stop` says otherwise."""

    seconds: float
    steps: int
    must_stop: Callable[[], bool] = lambda: False
    clock: Clock = perf_counter


class Timing(NamedTuple):
    """One stretch of an arm's steps, without warm-up."""

    steps_s: Sequence[float]
    examples: float
    batches: float = 1.0  # that each of these steps stands for


class Usage(NamedTuple):
    gpu: float = nan
    cpu: float = nan
    peak_bytes: float = nan


class Meter(Protocol):
    """Watches the machine during a turn."""

    is_short_of_memory: bool

    @property
    def settling_s(self) -> float:
        """A turn has to last this long for a reading of the GPU's use to be of that turn alone."""

    def start(self, *, closely: bool) -> None: ...
    def stop(self) -> Usage: ...
    def free_bytes(self) -> float: ...
    def used_bytes(self) -> float: ...


@dataclass(frozen=True)
class Context:
    """Where arms run. `announce` is told what is going on; `steps` is how many a turn needs."""

    budget: Budget
    meter: Meter
    announce: Callable[[str], None] = lambda activity: None
    steps: int = TIMED_STEPS


class NotRun(Exception):
    """An arm declines. With no reason, it is left out of the result."""


@dataclass(eq=False)
class Arm:
    """`run` starts from nothing and leaves nothing running, so no arm can help or hinder another.

    Its first turn compiles, and is not counted.
    """

    name: str
    run: Callable[[StopRule], Timing]
    note: str = ""
    extras: dict[str, float] = field(default_factory=dict)
    is_reference: bool = False  # these two are explained at `Outcome`
    without_callback: str = ""
    is_ready: bool = False  # it has nothing to compile, so its first turn counts
    # For each turn so far: its mean step, and the time that it took beside its steps.
    costs: list[tuple[float, float]] = field(default_factory=list)
    peak_bytes: float = nan
    failure: str | None = None

    @property
    def step_s(self) -> float:
        """In a usual turn. One pause of the whole machine must not make it look unaffordable."""
        return _low_median(step_s for step_s, _ in self.costs)

    @property
    def overhead_s(self) -> float:
        return _low_median(overhead_s for _, overhead_s in self.costs)


def _low_median(values: Iterable[float]) -> float:
    ordered = sorted(values) or [nan]
    return ordered[(len(ordered) - 1) // 2]


@dataclass(frozen=True)
class Plan:
    """The baseline comes first. `conclude` may give a better sentence than the general one."""

    arms: Sequence[Arm]
    conclude: Callable[[Sequence[Outcome]], str | None] = lambda outcomes: None
    notes: Sequence[str] = ()
    fewest_rounds: int = 0  # for arms that are also compared with each other
    needed: Sequence[Arm] | None = None  # if given, all other arms get only a few rounds
    # The arm that the conclusion recommends, of those that are gains.
    choose: Callable[[Sequence[Outcome]], Outcome | None] = fastest
    not_gains: Sequence[str] = ()  # arms whose gain is none that the user could have
    # For each arm with a full cache, the name of the one that is timed as that fills.
    colds: Mapping[str, str] = field(default_factory=dict)
    seeks_fastest: bool = False  # where time is short, the slowest arms are given up first
    measures_memory: bool = False  # memory is watched closely, which takes a little time
