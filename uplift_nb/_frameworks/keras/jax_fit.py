"""Follows `fit` on JAX, where Python fetches every batch and the step returns before it is done."""

from math import nan
from time import perf_counter, thread_time
from typing import Any

import jax

from uplift_nb._core.measurements import Eager
from uplift_nb._frameworks.jax import placement
from uplift_nb._frameworks.jax.results import Results
from uplift_nb._frameworks.keras.fit import KerasFit, is_float32
from uplift_nb._recorder.events import Batches, Fetch
from uplift_nb._recorder.loader import LoaderTimings
from uplift_nb._recorder.probes import AsyncDevice, ModelLocation


class JaxFit(KerasFit):
    has_own_loader = True
    needs_arguments = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_eager = bool(self.model.run_eagerly or not self.model.jit_compile)
        self._results = Results()
        loader = self.log.facts.loader
        self._loader = self.log.input_probe = LoaderTimings(loader) if loader else None
        self.lines = self._loader.lines if self._loader else None
        self._cpu_s = self._wall_s = 0.0
        self._clocks = (0.0, 0.0)

    def locate_model(self) -> ModelLocation | None:
        return locate(self.model)

    def loaded(self, data: Any, start: float, end: float, cpu_s: float) -> None:
        """Keras has taken a batch from the user's input, perhaps for a later step."""
        self.events.emit(Fetch(start, end, None, 0.0))
        if self._loader and self.log.calls:
            self._loader.add_time(end - start, cpu_s)

    def handed_over(self, data: Any, *_: float, is_stacked: bool) -> None:
        """The step has its batch. Copying it to the device is the same for any input: no wait."""
        # In newer Keras, a call's batches come stacked, or at an epoch's end as a list.
        is_list = type(data).__name__ == "PartialBatchList"
        batches, examples, byte_count = 0, 0, 0
        for batch in data if is_list else [data]:
            leaves = jax.tree_util.tree_leaves(batch)
            shape: Any = (*(() if is_stacked and not is_list else (1,)), *_shape(leaves), nan)
            batches += shape[0]
            examples += shape[0] * shape[1]
            byte_count += sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
        self.events.emit(Batches(batches, examples))
        if self._loader and self.log.calls:
            self._loader.add_batches(batches, byte_count / batches)
        if self.is_eager:
            self._clocks = thread_time(), perf_counter()

    def take_results(self, results: Any) -> None:
        compiles = self.log.compiles
        if (
            self.is_eager
            and self.log.calls
            and not (compiles and compiles[-1].time_s > self._clocks[1])
        ):
            # XLA's arithmetic runs on other threads, so this thread's time is Python and dispatch.
            self._cpu_s += thread_time() - self._clocks[0]
            self._wall_s += perf_counter() - self._clocks[1]
            self.log.facts.eager = Eager(nan, min(self._cpu_s / self._wall_s, 1.0))
        self._results.latest = results if self._is_asynchronous else None
        super().take_results(results)
        self._results.calls += 1

    def note_late_failure(self) -> None:
        """Keras lets the error of an asynchronous step pass, and goes on with its broken result."""
        if self.run and self._results.failure:
            failure, calls = self._results.failure
            self.run.note_failure(failure, calls * self.log.facts.batches_per_call)

    def _device(self) -> AsyncDevice | None:
        return self._results if self._is_asynchronous else None


def locate(model: Any) -> ModelLocation:
    # During an epoch the weights are taken out of their variables.
    state = getattr(model, "_jax_state", None) or [v._value for v in model.trainable_variables]
    return placement.locate(state, is_float32=is_float32(model))


def _shape(leaves: list[Any]) -> tuple[int, ...]:
    return next((leaf.shape for leaf in leaves if getattr(leaf, "shape", ())), ())
