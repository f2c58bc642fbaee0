"""Follows `fit` on JAX, where Python fetches every batch and the step returns before it is done."""

from math import nan
from time import perf_counter, thread_time
from typing import Any

import jax

from uplift_nb._core.measurements import Eager
from uplift_nb._frameworks.jax import placement
from uplift_nb._frameworks.keras.fit import KerasFit, is_float32
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.loader import LoaderTimings
from uplift_nb._recorder.log import Feed, RunLog
from uplift_nb._recorder.probes import AsyncDevice, Site, Wait


class Results:
    """A step is done when its results are. Unlike its state, they are not donated to the next."""

    marks_in_order = True

    def __init__(self) -> None:
        self.latest: Any = None
        self.failure: tuple[BaseException, int] | None = None  # the first, and the calls before it
        self._calls = 0

    def mark(self) -> Wait:
        results, self.latest = self.latest, None
        before, self._calls = self._calls, self._calls + 1

        def wait() -> float | None:
            try:
                jax.block_until_ready(results)
            except RuntimeError as error:
                self.failure = self.failure or (error.with_traceback(None), before)
                return None
            return perf_counter()

        return wait


class JaxFit(KerasFit):
    def __init__(self, hub: Hub, model: Any, log: RunLog) -> None:
        super().__init__(hub, model, log)
        self.is_eager = bool(model.run_eagerly or not model.jit_compile)
        self._results = Results()
        self._loader = log.pipelines = LoaderTimings(log.loader) if log.loader else None
        self._batches = 0
        self._cpu_s = self._wall_s = 0.0
        self._clocks = (0.0, 0.0)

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

    def loaded(self, data: Any, start: float, cpu_s: float) -> None:
        """Keras has taken a batch from the user's input, perhaps for a later step."""
        if self.cycle and self.log:
            self.cycle.add_fetch(start, end := perf_counter(), None)
            if self._loader and self.log.calls:
                self._loader.add_time(end - start, thread_time() - cpu_s)

    def handed_over(self, data: Any, *_: float, is_stacked: bool) -> None:
        """The step has its batch. Copying it to the device is the same for any input: no wait."""
        cycle = self.cycle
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
            cycle.examples = shape[0] * shape[1] + (cycle.examples if cycle.examples > 0 else 0)
        cycle.batches = self._batches = self._batches + batches
        if self._loader and self.log.calls:
            self._loader.add_batches(batches, byte_count / batches)
        if self.is_eager:
            self._clocks = thread_time(), perf_counter()

    def step_returned(self, results: Any) -> None:
        cycle, log = self.cycle, self.log
        if self.is_eager and cycle and log and log.calls and not self._has_compiled(log):
            # XLA's arithmetic runs on other threads, so this thread's time is Python and dispatch.
            self._cpu_s += thread_time() - self._clocks[0]
            self._wall_s += perf_counter() - self._clocks[1]
            log.eager = Eager(nan, min(self._cpu_s / self._wall_s, 1.0))
        self._results.latest = results if self.asynchronous else None
        super().step_returned(results)

    def finish(self, error: BaseException | None) -> None:
        """Keras lets the error of an asynchronous step pass, and goes on with its broken result."""
        log = self.log
        super().finish(error)
        if (
            log
            and self._results.failure
            and self.hub.read_out_of_memory(self._results.failure[0], False)
        ):
            failure, calls = self._results.failure
            self._ran_out_of_memory(log, failure, calls * log.batches_per_call)

    def _has_compiled(self, log: RunLog) -> bool:
        return bool(self.cycle and log.compiles and log.compiles[-1].time_s > self.cycle.start)

    def _async_device(self) -> AsyncDevice | None:
        return self._results if self.asynchronous else None


def _shape(leaves: list[Any]) -> tuple[int, ...]:
    return next((leaf.shape for leaf in leaves if getattr(leaf, "shape", ())), ())
