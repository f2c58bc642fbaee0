"""What hooks report about a training thread. Times are `perf_counter` readings.

Events are made in every step, so they are plain slots classes, which are the quickest to build.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import nan
from typing import Literal, Protocol

from uplift_nb._core.measurements import Compile, Stage
from uplift_nb._core.observations import ModelCalls
from uplift_nb._core.source import Source, Stack
from uplift_nb._recorder.probes import InputProbe

# How far a piece of work goes toward training.
FORWARD, GRADIENT, UPDATE = range(3)

HostKind = Literal["callback", "restart", "code", "preparing", "predict", "loader", "model"]


class Feed(Protocol):
    """One iterator over a dataset."""

    serial: int  # counts up, in the order of their first use
    site: Stack  # where it was first used
    batch_size: float  # of a full batch

    @property
    def make_probe(self) -> Callable[[Stage | None], InputProbe] | None:
        """For a feed that brings its own probe, whatever trains on it. It gets the stand-in."""

    def taken(self) -> int | None:
        """How many batches it has given since we first saw it."""


@dataclass(slots=True)
class UnseenFeed:
    """Stands for the batches of a validation loop that no hook sees being fetched."""

    site: Stack
    serial: int = -1
    batch_size: float = nan
    make_probe = None

    def taken(self) -> None:
        return None


@dataclass(slots=True)
class Fetch:
    """Python asked for a batch. `examples` is None if the input had run out."""

    start: float
    end: float
    feed: Feed | None
    examples: float | None
    overhead_s: float = 0.0  # the part that is a fixed cost of the step, and no wait


@dataclass(slots=True)
class Unwrap:
    """An optional batch was opened, which ends its fetch."""

    time: float
    examples: float


@dataclass(slots=True)
class Batches:
    """The step was given this many batches, and examples beyond those of its fetches."""

    count: int
    examples: float


@dataclass(slots=True)
class FirstUse:
    """An iterator is about to give its first batch.

    Stages that run out while they fill a buffer for that batch can only be timed from now on.
    """

    feed: Feed
    in_graph: bool


@dataclass(slots=True)
class IteratorCreated:
    start: float
    end: float


@dataclass(slots=True)
class IteratorClosed:
    start: float
    end: float


@dataclass(slots=True)
class GraphFetch:
    """The part of a `Call` that says that its graph fetched by itself."""

    feed: Feed
    start: float  # of the graph, after any tracing
    batches: int  # in each call, where no `fit` says so
    python_clock: float  # the input probe's, after the call
    model_s: float  # in the model's own Python functions, which need not wait for the fetch


@dataclass(slots=True)
class Call:
    """A compiled function ran. `key` tells it from other functions."""

    start: float
    end: float
    level: int
    key: int
    fetch: GraphFetch | None = None
    examples: float = nan  # for a loop whose fetches are not seen
    may_train: bool = False  # it is a part of a step after all, if an update soon follows


@dataclass(slots=True)
class Continued:
    """The step went on with work that does not show what it is for, such as an update op by op."""

    start: float
    end: float


@dataclass(slots=True)
class Evaluated:
    """The model was run with no gradient, and not for the sake of a step."""

    start: float
    end: float
    site: Stack
    examples: float = nan
    compile: Compile | None = None
    goes_on: bool = False  # with the batch of the one before


@dataclass(slots=True)
class HelperCall:
    """A compiled function ran that is no model. Outside a step, it is host time of that kind."""

    start: float
    end: float
    kind: HostKind
    source: Source


@dataclass(slots=True)
class EagerBegan:
    """Op-by-op work began, which an `EagerWork` will end."""

    time: float


@dataclass(slots=True)
class EagerWork:
    start: float
    end: float
    level: int


@dataclass(slots=True)
class Collective:
    """The latest fetch or call spent this long with other workers. NaN if it was not timed."""

    seconds: float = nan
    call_end: float | None = None  # of the `Call` that it was in
    in_fetch: bool = False


@dataclass(slots=True)
class Caller:
    """The user's code that makes the following calls."""

    stack: Stack


@dataclass(slots=True)
class HostTime:
    """Time between steps whose owner is known. Without a source, it is the run's own line."""

    start: float
    seconds: float
    kind: HostKind
    source: Source | None


@dataclass(slots=True)
class ModelCalled:
    """The user's code called `predict` or `evaluate`, during a run or between two."""

    call: ModelCalls


@dataclass(slots=True)
class Compiled:
    compile: Compile
    replaces_latest: bool = False
    in_validation: bool = False


@dataclass(slots=True)
class MarkBegan:
    """A step that the user marks, or that a framework runs in one blocking call."""

    time: float
    examples: int | None


@dataclass(slots=True)
class MarkEnded:
    end: float
    has_failed: bool
    level: int = UPDATE


@dataclass(slots=True)
class LoopEnded:
    """A loop gives no sign that it is over, so this comes from whatever follows it."""

    is_out_of_memory: bool = False


# The boundaries that a `fit` announces.


@dataclass(slots=True)
class StepBegan:
    """`start` to `end` is the time that the step's opening callbacks took."""

    start: float
    end: float
    batch: int


@dataclass(slots=True)
class StepEnded:
    returned_at: float
    result_at: float  # when the closing callbacks began, with the step's results in hand
    end: float


@dataclass(slots=True)
class StepsEnded:
    """The epoch's training is over. The counts correct steps that fetch inside their graph."""

    batches: int | None = None  # that the iterator has given
    examples: float | None = None


@dataclass(slots=True)
class EpochEnded:
    time: float


Event = (
    Fetch
    | Unwrap
    | Batches
    | FirstUse
    | IteratorCreated
    | IteratorClosed
    | Call
    | Continued
    | Evaluated
    | HelperCall
    | EagerBegan
    | EagerWork
    | Collective
    | Caller
    | HostTime
    | ModelCalled
    | Compiled
    | MarkBegan
    | MarkEnded
    | LoopEnded
    | StepBegan
    | StepEnded
    | StepsEnded
    | EpochEnded
)
