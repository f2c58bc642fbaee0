"""Trains for one turn. An adapter subclasses `Trainer` for a loop of its framework's."""

import functools
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from types import GeneratorType
from typing import Any, TypeVar

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.arms import StopRule, Timing
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.stopwatch import Stopwatch

# Lists the iterators that are made inside it, and stops their background work as it ends.
InputCloser = Callable[[], AbstractContextManager[Sequence[Any]]]
Path = tuple[Any, ...]  # the keys that lead from a batch to one of its parts
T = TypeVar("T", bound="Trainer")


class Backend:
    """The framework that runs a model's steps. The defaults are those of a CPU."""

    name = ""

    def device_wait(self) -> Callable[[Any], object] | None:
        """Where steps are asynchronous: what waits for the step that gave this result."""
        return None

    def has_accelerator(self) -> bool:
        return False

    def reset_device_peak(self) -> None: ...

    def device_peak_bytes(self) -> float | None:
        """Since the reset. None if the framework cannot tell."""
        return None


@dataclass(kw_only=True)
class Trainer:
    step: Any = None  # is called once for each step
    backend: Backend = field(default_factory=Backend)
    input_closers: Sequence[InputCloser] = ()
    around: Callable[[], AbstractContextManager[object]] = nullcontext  # is entered for each turn
    pause_s: float = 0.0  # after each step, in place of callbacks
    # The result of the step before the latest. Waiting for that one leaves the device busy, as it
    # is in training.
    _result: Any = field(default=None, init=False)

    def run(self, batches: Batches, rule: StopRule) -> Timing:
        wait = self.backend.device_wait()
        finish = (lambda: wait(self._result)) if wait else None
        watch = Stopwatch(
            rule, whole=batches.whole, finish=finish, burst=batches.burst, epoch=batches.epoch
        )
        with self.around():
            while not watch.has_enough:
                seen = watch.steps_seen
                with self._open(batches) as data:
                    is_stopped = self._pass(data, watch)
                batches.used((watch.steps_seen - seen) * self.batches_per_call)
                if is_stopped:
                    watch.add_ending(batches.ending_s)
                else:
                    watch.ran_out()
                    if watch.steps_seen - seen < 2:
                        raise UpliftError("A pass has too few batches to be timed. Pass more data.")
        timing = watch.timing(batches.examples, self.batches_per_call)
        self._result = None
        return timing

    @property
    def batches_per_call(self) -> int:
        return 1

    def retraced(self: T, **changes: Any) -> T:
        """A copy that leaves the traces of the user's model as they are."""
        return replace(self, **changes)

    @contextmanager
    def _open(self, batches: Batches) -> Iterator[Any]:
        with ExitStack() as stack:
            lists = [stack.enter_context(closer()) for closer in self.input_closers]
            made = batches.make()
            if isinstance(made, GeneratorType):  # which stops its workers
                stack.callback(made.close)
            yield made
            if batches.inspect and (iterators := next(filter(None, lists), None)):
                batches.inspect(iterators[0])

    def _pass(self, data: Any, watch: Stopwatch) -> bool:
        """Returns whether the stopwatch ended it, and not the data."""
        raise NotImplementedError

    def _end_step(self, watch: Stopwatch) -> bool:
        if self.pause_s:
            time.sleep(self.pause_s * self.batches_per_call)
        return watch.step_ended()


@dataclass(kw_only=True)
class StepTrainer(Trainer):
    """Calls `step(batch)` in a plain loop. Without a step, it only reads."""

    step: Any = lambda batch: None
    iterate: Callable[[Any], Any] = lambda data: data

    def _pass(self, data: Any, watch: Stopwatch) -> bool:
        batches = iter(self.iterate(data))
        watch.pass_begins()
        for batch in batches:
            self.step(batch)
            if self._end_step(watch):
                return True
        return False


@dataclass(frozen=True)
class RecordedStep:
    """Calls the functions that a recorded loop called, on the same parts of a batch."""

    functions: Sequence[Any] = ()
    arguments: Sequence[tuple[Sequence[Path], Mapping[str, Path]]] = ()  # by position, and by name

    def __call__(self, batch: Any) -> None:
        def part(path: Path) -> Any:
            return functools.reduce(operator.getitem, path, batch)

        for function, (paths, keywords) in zip(self.functions, self.arguments, strict=True):
            function(*map(part, paths), **{name: part(path) for name, path in keywords.items()})


def functions_of(step: Any) -> Sequence[Any]:
    return step.functions if isinstance(step, RecordedStep) else [step]
