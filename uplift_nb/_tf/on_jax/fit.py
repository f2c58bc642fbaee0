"""Follows `fit` on JAX, where Python fetches every batch and the step returns before it is done."""

import inspect
from collections.abc import Iterator
from math import nan
from time import perf_counter, thread_time
from typing import Any

import jax

from uplift_nb._core.measurements import Eager
from uplift_nb._recorder.completion import AsyncDevice, Wait
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.loader import LoaderTimings
from uplift_nb._recorder.log import Feed, RunLog, Site
from uplift_nb._tf.keras_fit import KerasFit, is_float32
from uplift_nb._tf.on_jax import placement
from uplift_nb._tf.patching import hide_frame


class Results:
    """A step is done when its results are. Unlike its state, they are not donated to the next."""

    marks_in_order = True

    def __init__(self) -> None:
        self.latest: Any = None

    def mark(self) -> Wait:
        results, self.latest = self.latest, None

        def wait() -> float | None:
            try:
                jax.block_until_ready(results)
            except RuntimeError:
                return None  # the step failed; the user's next read raises that too
            return perf_counter()

        return wait


class JaxFit(KerasFit):
    def __init__(self, hub: Hub, model: Any, log: RunLog) -> None:
        super().__init__(hub, model, log)
        self.is_eager = bool(model.run_eagerly or not model.jit_compile)
        self._results = Results()
        self._loader = log.pipelines = LoaderTimings(log.loader) if log.loader else None
        self._batches = 0
        self._cpu_clock = self._cpu_s = self._wall_s = 0.0

    def site(self) -> Site | None:
        return placement.site_of(self.model, is_float32=is_float32(self.model))

    def step_began(self, batch: int, start: float, end: float) -> None:
        super().step_began(batch, start, end)
        self._batches = 0

    def fetched(self, feed: Feed, start: float, end: float, examples: float | None) -> None:
        """tf.data's fetch is only a part of the one that `loaded` reports."""
        if self.cycle and self.log and examples is not None and not self.cycle.feeds:
            self.cycle.feeds = (feed,)
            self._follow(self.log, self.cycle)

    def loaded(self, data: Any, start: float, cpu_s: float, *, is_stacked: bool) -> None:
        cycle, end = self.cycle, perf_counter()
        if not (cycle and self.log):
            return
        # In newer Keras, a call's batches come stacked, or at an epoch's end as a list.
        is_list = type(data).__name__ == "PartialBatchList"
        batches, byte_count = 0, 0
        for batch in data if is_list else [data]:
            leaves = jax.tree_util.tree_leaves(batch)
            shape: Any = (*(() if is_stacked and not is_list else (1,)), *_shape(leaves), nan)
            batches += shape[0]
            byte_count += sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
            cycle.add_examples(shape[0] * shape[1])
        cycle.add_fetch(start, end)
        cycle.batches = self._batches = self._batches + batches
        if self._loader and self.log.calls:
            self._loader.add(end - start, cpu_s, batches, byte_count / batches)
        self._cpu_clock = thread_time() if self.is_eager else 0.0

    def step_returned(self, results: Any) -> None:
        cycle, log = self.cycle, self.log
        if self.is_eager and cycle and log and log.calls and not self._has_compiled(log):
            # XLA's arithmetic runs on other threads, so this thread's time is Python and dispatch.
            self._cpu_s += thread_time() - self._cpu_clock
            self._wall_s += perf_counter() - cycle.fetch_end
            log.eager = Eager(nan, min(self._cpu_s / self._wall_s, 1.0))
        self._results.latest = results if self.asynchronous else None
        super().step_returned(results)

    def _has_compiled(self, log: RunLog) -> bool:
        return bool(self.cycle and log.compiles and log.compiles[-1].time_s > self.cycle.start)

    def _async_device(self) -> AsyncDevice | None:
        return self._results if self.asynchronous else None


def _shape(leaves: list[Any]) -> tuple[int, ...]:
    return next((leaf.shape for leaf in leaves if getattr(leaf, "shape", ())), ())


class TimedBatches:
    """Stands in for the iterator from which Keras's step takes its batches."""

    def __init__(self, batches: Iterator[Any], hub: Hub, owner: Any) -> None:
        self._batches = batches
        self._hub = hub
        parameters = inspect.signature(owner.data_adapter.get_jax_iterator).parameters
        self._is_stacked = owner.steps_per_execution > 1 and "super_batch" in parameters

    def __iter__(self) -> "TimedBatches":
        return self

    def __next__(self) -> Any:
        start, cpu_s = perf_counter(), thread_time()
        try:
            data = next(self._batches)
        except BaseException as error:
            hide_frame(error)
            raise
        watch = self._hub.watch()
        if isinstance(watch.tracker, JaxFit) and not watch.busy:
            self._hub.faults.guard("step timing", self._report, watch.tracker, data, start, cpu_s)
        return data

    def _report(self, fit: JaxFit, data: Any, start: float, cpu_s: float) -> None:
        fit.loaded(data, start, thread_time() - cpu_s, is_stacked=self._is_stacked)
