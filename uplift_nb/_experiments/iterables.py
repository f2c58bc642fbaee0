"""Batches from a Python iterable that starts anew each time that it is iterated."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import module_of
from uplift_nb._experiments import interrupts, parts
from uplift_nb._experiments.arms import Budget, Context, NotRun
from uplift_nb._experiments.batches import WARM, Batches, Data, FirstBatches
from uplift_nb._experiments.borrowing import kinds
from uplift_nb._experiments.borrowing.reachable import find_reachable
from uplift_nb._experiments.errors import describe_error
from uplift_nb._experiments.job import JobData

# So many batches are read at first, unless that takes more than this part of the budget.
FIRST_BATCHES, FIRST_SHARE = 4, 0.05

_REBATCHED = (
    "Other batch sizes were made by joining or splitting your batches, so any work that your "
    "loader does once a batch was not saved."
)


def is_restartable(data: Any) -> bool:
    """An object with `__iter__`, a sequence, or a function of no arguments that gives either."""
    if isinstance(data, str | bytes | Mapping | type) or hasattr(data, "shape"):
        return False
    if isinstance(data, tuple) and all(hasattr(part, "shape") for part in data):
        return False  # the arrays `(x, y)`
    if kinds.comes_from(data, "tensorflow") or (
        kinds.comes_from(data, "torch") and not hasattr(type(data), "__iter__")
    ):
        return False  # a distributed dataset, or one of single examples
    if inspect.isroutine(data) or hasattr(data, "func"):
        return _needs_no_arguments(data)
    kind = type(data)
    is_sequence = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return (is_sequence or hasattr(kind, "__iter__")) and not kinds.is_stream(kind)


def _needs_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def borrow_iterable(data: Any, is_pure: Callable[[Any], bool]) -> JobData:
    reachable = find_reachable([data], is_pure=is_pure)
    for name, value in reachable:
        if module_of(type(value)).startswith("tensorflow.python.data."):
            raise UpliftError(
                f"The data reads `{name}`, a tf.data dataset, whose shuffles and caches could not "
                "be put back. Pass that dataset itself, and convert each batch in the step."
            )
    return JobData("iterable", data, reachable, lambda context, *_: IterableData(data, context))


class IterableData(Data):
    def __init__(self, source: Any, context: Context) -> None:
        self.source = source
        self.length = self._count_batches()
        self._notes = [] if isinstance(source, list | tuple) else [WARM]
        self.first_read = self._read_first(context)
        sizes = [self._count_examples(batch) for batch in self.first_read]
        self.batch_size = sizes[0]
        whole = self.first_read[:-1] if self.length == len(sizes) > 1 else self.first_read
        self.examples = examples = fmean(size or 1 for size in sizes[: len(whole)])
        self.first = FirstBatches(
            [size or 1 for size in sizes],
            fmean(map(parts.count_bytes, self.first_read)),
            lambda: Batches(lambda: cycle(whole), examples),
        )

    def read(self) -> Iterator[Any]:
        """One pass over the data."""
        source = self.source
        if not hasattr(source, "__iter__") and hasattr(source, "__len__"):
            # Indexing need not raise an IndexError at the end.
            source = map(source.__getitem__, range(len(source)))
        iterator = iter(source if isinstance(source, Iterable) else source())
        try:
            yield from iterator
        finally:
            if iterator is not source and hasattr(iterator, "close"):
                iterator.close()

    def batches(self) -> Batches:
        return self.lengthened(FIRST_BATCHES)

    def lengthened(self, fewest_batches: int) -> Batches:
        passes = -(-fewest_batches // (self.length or fewest_batches))

        def read() -> Iterator[Any]:
            for _ in range(passes):
                yield from self.read()

        return Batches(read, self.examples)

    def resized(self, batch_size: int) -> Batches:
        if self.length and self.length * self.examples < batch_size:
            raise NotRun(f"there are only {self.length * self.examples:,.0f} examples.")
        self._notes.append(_REBATCHED)
        own = self.lengthened(round(FIRST_BATCHES * batch_size / self.examples) + 1)
        return replace(own, make=lambda: _rebatch(own.make(), batch_size), examples=batch_size)

    def find_length(self, budget: Budget) -> int | None:
        if self.length:
            return self.length
        count = 0
        with closing(self.read()) as batches:  # type: ignore[type-var]
            for _ in batches:
                count += 1
                interrupts.check()
                if not budget.left_s:
                    return None
        return count

    def notes(self) -> list[str]:
        return self._notes

    def _count_batches(self) -> int | None:
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):
            return None

    def _count_examples(self, batch: Any) -> int | None:
        return parts.count_examples(batch)

    def _read_first(self, context: Context) -> list[Any]:
        budget, found = context.budget, []
        try:
            with closing(self.read()) as batches:  # type: ignore[type-var]
                for batch in batches:
                    found.append(batch)
                    is_late = budget.left_s < (1 - FIRST_SHARE) * budget.seconds
                    if len(found) == FIRST_BATCHES or is_late:
                        return found
        except UpliftError as refusal:
            raise UpliftError(describe_error(refusal)) from None
        except Exception as error:
            why = describe_error(error)
            raise UpliftError(f"The dataset fails when it is read: {why}") from error
        if not found:
            raise UpliftError("The dataset is empty. Pass one that has batches.")
        self.length = len(found)
        return found


def _rebatch(batches: Iterable[Any], size: int) -> Iterator[Any]:
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        rows += parts.count_examples(batch) or 0
        if rows >= size:
            joined, whole = parts.join_batches(held), rows - rows % size
            for start in range(0, whole, size):
                yield parts.take_rows(joined, slice(start, start + size))
            rows -= whole
            held = [parts.take_rows(joined, slice(whole, None))] if rows else []
