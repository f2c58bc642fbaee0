"""What the recorder asks of a framework's adapter."""

from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, NamedTuple, Protocol

from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._core.measurements import Floats, Stage
from uplift_nb._core.observations import HotLine
from uplift_nb._core.source import Frames, Source
from uplift_nb._recorder.devices import Reading
from uplift_nb._recorder.tracing import Timings

# Blocks until the device has finished, and gives that time. None if the work failed.
Wait = Callable[[], float | None]
# What a thread is doing while it is inside a framework's function. "model" is a direct call of
# a model, and "worker" calls the user's input code on another thread.
Role = Literal["input", "step", "model", "worker"]


class ModelLocation(NamedTuple):
    """Where the model is, and how to read the framework's allocators there."""

    placement: Placement
    allocators: Callable[[], list[Reading]] | None = None


class AsyncDevice(Protocol):
    """A device that runs a step after the call that launched it has returned."""

    # True if a mark takes its place in the device's queue. If not, waiting on any mark waits for
    # all that has been launched by then.
    marks_in_order: bool

    def mark(self) -> Wait:
        """Called on the training thread, after a launch. Another thread calls the result."""


class StepSampler(Protocol):
    """An adapter's look at each sample of a loop's stack that falls inside a step."""

    @property
    def has_found(self) -> bool:
        """Whether any has shown work inside the step that is not the model's."""

    @property
    def needs_trace(self) -> bool:
        """Whether Python in the step holds the GIL, which hides it from the samples."""

    def take(self, stack: Frames, pause_s: float, late_s: float) -> None:
        """`late_s` is how long the sample was held up after its pause."""

    def take_trace(self, timings: Timings) -> None:
        """Of the inside of one step."""


def count_in_step(batches: int, steps: int) -> int:
    """A step takes several batches where it accumulates gradients, or has several loaders."""
    return max(round(batches / max(steps, 1)), 1)


class InputProbe:
    """Times the input stages of one run."""

    wants_stack = False  # whether `sample` has any use for one just now

    def __init__(self) -> None:
        self.unavailable: dict[str, str] = {}
        self.overlaps = False  # whether anything prepares batches ahead of the step

    @property
    def needs_samples(self) -> bool:
        """Whether Python code may load batches in this process, though no step waits for it."""
        return True

    @property
    def explains_waits(self) -> bool:
        """Whether counters that last as long as the iterator show where a wait comes from."""
        return False

    def stages(self, fetches: int) -> list[Stage]:
        raise NotImplementedError

    def attach(self, feed: Any, fetches: int, in_graph: bool) -> None:
        """Starts to follow an iterator whose first batch is the run's `fetches`-th."""

    def poll(self) -> None:
        """Called a few times a second, off the training thread."""

    def sample(self, stack: Frames, weight_s: float, late_s: float) -> None:
        """Takes the training thread's stack, which stands for that time and was read that late."""

    def hot_lines(self) -> list[HotLine]:
        """Those that it has found by itself, as in other processes."""
        return []

    def traced_lines(self) -> list[Timings]:
        """For each function whose calls were traced, in this process."""
        return []

    def resume(self) -> None:
        """Called when its run goes on, after another probe has timed the validation."""

    def buffered_bytes(self) -> tuple[Floats, Floats] | None:
        return None

    def close(self) -> None: ...

    # The rest is for steps that fetch inside their graph, where Python sees no fetch.

    def python_clock(self) -> float:
        """Seconds spent so far in the pipeline's Python functions."""
        return 0.0

    def gaps(self, first: int, stop: int) -> Floats | None:
        """The time from the end of each of these fetches to the start of the next."""
        return None

    def forget_gaps(self, before: int) -> None: ...


class Probes:
    """Every answer may be None, which leaves the question to the next framework."""

    name: str  # saved with a run
    modules: tuple[str, ...] = ()  # it is hooked when one of these is imported

    def describe_input(self, data: Any) -> Stage | None:
        """The stage to show for a loader of its own, which another framework's `fit` was given."""
        return None

    def input_probe(self, stand_in: Stage | None) -> InputProbe | None:
        """`stand_in` is the stage to show for input that is not the framework's own pipeline."""
        return None

    def device_fence(self) -> AsyncDevice | None:
        return None

    def locate_default(self) -> ModelLocation | None:
        """Where the framework puts a model, for a run that failed before its own was seen."""
        return None

    def read_out_of_memory(self, error: BaseException, on_cpu: bool) -> OutOfMemory | None:
        """None for any other error."""
        return None

    def role_of(self, code: CodeType) -> Role | None:
        """Asked about the functions of its own modules."""
        return None

    def name_host_work(self, calls: Frames) -> Source | None:
        """For a trainer that runs the loop: which of its parts is at work between two steps.

        `calls` is what the user's innermost line has called, outermost first. A part with no
        name is the trainer's fixed cost for a step.
        """
        return None
