"""`prefetch` and `parallelism` for a Python iterable: threads read it ahead of the step."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, takewhile
from typing import Any

from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import Arm, Plan
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.iterables import IterableData
from uplift_nb._experiments.plans.input import in_parallel, require_buffer

DEPTHS, WORKERS = (1, 4, 16), (2, 4, 8)
# Each thread works this many batches ahead, as a worker of a DataLoader does.
WORKER_DEPTH = 2

_IN_A_THREAD = (
    "To get that, read the batches in a background thread. That keeps your data only if the "
    "loader shares no random generator or other state with the training loop."
)
_IN_SHARES = (
    "To get that, each thread has to read its own share of the data, as the workers of a "
    "DataLoader or of Grain do. That may change the order of the batches and their random numbers."
)
_END = object()


def prefetch(harness: Harness, values: Any) -> Plan:
    depths = DEPTHS if values is None else checked.counts(values, "A depth", off=True)
    arms = [
        _arm(harness, f"prefetch {depth}", 1, depth) if depth else harness.arm("prefetch off")
        for depth in depths
    ]
    return in_parallel(harness, arms, _IN_A_THREAD)


def parallelism(harness: Harness, values: Any) -> Plan:
    counts = WORKERS if values is None else checked.counts(values, "A number of workers")
    arms = [_arm(harness, f"workers {count}", count, WORKER_DEPTH) for count in counts]
    if not _is_indexed(harness.job.data.value):
        for arm in arms:
            arm.note = "an estimate: each thread read the data from its start, and not a share."
    return in_parallel(harness, arms, _IN_SHARES)


def _arm(harness: Harness, name: str, threads: int, depth: int) -> Arm:
    data = harness.data
    assert isinstance(data, IterableData)
    buffer_bytes = threads * depth * data.first.mean_bytes

    def batches() -> Batches:
        require_buffer(harness, buffer_bytes)
        own, source = data.batches(), data.source

        def share(first: int) -> Iterable[Any]:
            if threads == 1 or not _is_indexed(source):
                return own.make()  # type: ignore[no-any-return]
            indices = range(first, max(len(source), 2 * threads + 1), threads)
            return (source[index % len(source)] for index in indices)

        return replace(own, make=lambda: _read_ahead(share, threads, depth), burst=threads)

    arm = harness.arm(name, batches)
    arm.extras["buffer_bytes"] = buffer_bytes
    return arm


def _is_indexed(source: Any) -> bool:
    """Whether its items are known to be its batches."""
    return isinstance(source, Sequence) or not (callable(source) or hasattr(source, "__iter__"))


def _read_ahead(share: Callable[[int], Iterable[Any]], count: int, depth: int) -> Iterator[Any]:
    """Takes a batch from each of `count` threads in turn. None outlives the generator."""
    is_over = threading.Event()
    buffers = [queue.Queue[Any](depth) for _ in range(count)]
    errors: list[BaseException] = []

    def work(index: int) -> None:
        try:
            for batch in share(index):
                buffers[index].put(batch)
                if is_over.is_set():
                    return
        except BaseException as error:
            errors.append(error)
        buffers[index].put(_END)

    threads = [
        threading.Thread(target=work, args=[index], name="uplift-reader", daemon=True)
        for index in range(count)
    ]
    for thread in threads:
        thread.start()
    try:
        yield from takewhile(lambda batch: batch is not _END, map(queue.Queue.get, cycle(buffers)))
        if errors:
            raise errors[0]
    finally:
        is_over.set()
        for buffer in buffers:
            with suppress(queue.Empty):
                buffer.get_nowait()  # makes room for the one batch that its thread may still put
        for thread in threads:
            thread.join()
