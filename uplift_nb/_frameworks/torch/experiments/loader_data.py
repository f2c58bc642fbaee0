"""A DataLoader's batches for an experiment. Only copies of the user's loader are iterated."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, IterableDataset

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._experiments import parts
from uplift_nb._experiments.arms import Context, NotRun
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import find_reachable
from uplift_nb._experiments.iterables import FIRST_BATCHES, IterableData
from uplift_nb._experiments.job import JobData
from uplift_nb._experiments.purity.syntax import text_of
from uplift_nb._experiments.recorded import batches_in_epoch
from uplift_nb._frameworks.data_loaders import copy_loader
from uplift_nb._frameworks.torch.experiments.state import stop_workers

USUAL_PREFETCH = 2  # PyTorch's default
# Batches that wait may take this part of the free memory, and of the shared memory.
BUFFER_SHARE = 0.5
# A new worker that gives no batch for this long, beyond what the first batches took, is stuck.
PATIENCE_S = 30.0
_SHARED_MEMORY = "/dev/shm"


class Settings(NamedTuple):
    """The arguments of a DataLoader that decide how its batches are made, and not which."""

    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool

    @classmethod
    def of(cls, loader: Any) -> "Settings":
        return cls(*(getattr(loader, name) for name in cls._fields))

    def with_workers(self, count: int) -> "Settings":
        if not count:
            return Settings(0, None, False, self.pin_memory)
        return self._replace(num_workers=count, prefetch_factor=self.depth or USUAL_PREFETCH)

    @property
    def depth(self) -> int:
        return self.prefetch_factor or 0

    def changes_against(self, old: "Settings") -> dict[str, Any]:
        """As arguments. What goes with the number of workers by default is left out."""
        usual = old._replace(prefetch_factor=old.prefetch_factor or USUAL_PREFETCH)
        before = usual if self.num_workers else old
        return {k: v for k, v in self._asdict().items() if v != getattr(before, k)}

    def spelled_against(self, old: "Settings") -> list[str]:
        return [f"{name}={value}" for name, value in self.changes_against(old).items()]

    def apply(self, loader: Any, **others: Any) -> Any:
        """Gives a copy."""
        only_with_workers = {} if self.num_workers else {"timeout": 0}
        other = copy_loader(loader, **self._asdict(), **(others | only_with_workers))
        if not self.num_workers:
            other.multiprocessing_context = None
        return other


def is_streamed(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def borrow_loader(loader: Any, is_pure: Callable[[Any], bool]) -> JobData:
    roots = [loader, loader.dataset, loader.sampler, loader.batch_sampler]
    reachable = find_reachable(roots, is_pure=is_pure)
    if not reachable.codes and loader.batch_sampler is not None:
        # Batches are copies, and no code of the user's could write to the tensors behind them.
        found = reachable.objects.items()
        reachable.objects = {key: pair for key, pair in found if not torch.is_tensor(pair[1])}
    return JobData(
        "dataloader", loader, reachable, lambda context, _, run: LoaderData(loader, context, run)
    )


class LoaderData(IterableData):
    times_whole_epochs = True

    def __init__(self, loader: Any, context: Context, run: Run | None) -> None:
        self.own = Settings.of(loader)
        self._context = context
        if self.own.num_workers and not _forks(loader):
            _try_here(self.own.with_workers(0).apply(loader))
        began = perf_counter()
        super().__init__(copy_loader(loader, persistent_workers=False), context)
        self._timeout_s = loader.timeout or PATIENCE_S + perf_counter() - began
        self._epoch = batches_in_epoch(run) or self.length  # a loop may leave each pass early

    def batches(self, settings: Settings | None = None) -> Batches:
        if (self.length or FIRST_BATCHES) < 2 and not settings:
            return super().batches()
        return self._passes(settings or self.own, self.examples, self._epoch)

    def resized(self, batch_size: int) -> Batches:
        loader = self.source
        if loader.batch_size is None:  # the user's own code makes the batches
            return super().resized(batch_size)
        epoch = self._epoch and self._epoch * loader.batch_size / batch_size
        if (length := self.length or self._epoch) and length * loader.batch_size < 2 * batch_size:
            raise NotRun("there are too few examples for two batches of that size.")
        sampler = BatchSampler(loader.sampler, batch_size, drop_last=True)
        changes = {"batch_size": batch_size, "batch_sampler": sampler, "drop_last": True}
        return self._passes(self.own, batch_size, epoch, **changes)

    def for_recording(self) -> Batches:
        return Batches(lambda: _read(copy_loader(self.source)), self.examples)

    def buffer_bytes(self, settings: Settings) -> float:
        return settings.num_workers * settings.depth * self.first.mean_bytes

    def obstacle(self, settings: Settings) -> str | None:
        """Why these settings must not even be tried."""
        if settings.num_workers and not self.own.num_workers:
            if _forks(self.source) and any(
                comes_from(array, "jax", "jaxlib") or not getattr(array, "is_cpu", True)
                for array in parts.arrays_in(self.first_read)
            ):
                return "its batches are made on the device, which a worker process cannot use."
            if not _forks(self.source) and _is_script_unguarded():
                return "each worker would run your script again, as it has no `__main__` guard."
        needed, free = self.buffer_bytes(settings), self._context.meter.free_bytes()
        if os.path.isdir(_SHARED_MEMORY):  # workers hand their batches over in it
            free = min(free, shutil.disk_usage(_SHARED_MEMORY).free)
        if needed > max(BUFFER_SHARE * free, self.buffer_bytes(self.own)):
            return (
                f"its waiting batches need {units.size(needed)}, and only {units.size(free)} of "
                "shared memory are free."
            )
        return None

    def _count_examples(self, batch: Any) -> int | None:
        """A `collate_fn` may put the examples on another axis, or in a list."""
        return self.source.batch_size or super()._count_examples(batch)

    def _passes(
        self, settings: Settings, examples: float, epoch: float | None, **changes: Any
    ) -> Batches:
        if obstacle := self.obstacle(settings):
            raise NotRun(f"not tried: {obstacle}")

        def make() -> Iterator[Any]:
            loader = settings.apply(self.source, timeout=self._timeout_s, **changes)
            if settings.persistent_workers:
                _start_workers(loader)
            return _read(loader)

        return Batches(make, examples, burst=max(settings.num_workers, 1), epoch=epoch)


def _read(loader: Any) -> Iterator[Any]:
    """Starting the workers counts towards the first batch."""
    iterator = iter(loader)
    try:
        yield from iterator
    finally:
        stop_workers(iterator)
        stop_workers(loader._iterator)


class _Head:
    """The first batches of a sampler, or all of them once `count` is None."""

    def __init__(self, sampler: Any, count: int | None) -> None:
        self._sampler = sampler
        self.count = count

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self.count)

    def __len__(self) -> int:
        return len(self._sampler)


def _start_workers(loader: Any) -> None:
    """Persistent workers start once in a run, so they get a short epoch before any is timed."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    head = vars(loader)[name] = _Head(getattr(loader, name), loader.num_workers)
    for _ in loader:
        pass
    head.count = None


def _forks(loader: Any) -> bool:
    """Asking `multiprocessing` for its context would fix the choice for the user's program."""
    if context := loader.multiprocessing_context:
        return bool(context.get_start_method() == "fork")
    chosen = multiprocessing.get_start_method(allow_none=True)
    return (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"


def _try_here(loader: Any) -> None:
    """Only a forked worker inherits the guard against writing files, so one batch is read here."""
    try:
        next(iter(loader))
    except UpliftError:
        raise
    except Exception:  # it may work in a worker only
        return


def _is_script_unguarded() -> bool:
    script = getattr(sys.modules["__main__"], "__file__", None)
    return bool(script) and "__main__" not in text_of(str(script))
