"""Data that `fit` takes and that is no tf.data pipeline: arrays, and a `PyDataset`."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter
from typing import Any

import keras
from keras.src.trainers import data_adapters

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.arms import NotRun
from uplift_nb._experiments.batches import UNSEEN, WARM, Batches, Data
from uplift_nb._experiments.parts import join_batches
from uplift_nb._frameworks.keras.experiments.backend import KerasBackend
from uplift_nb._frameworks.keras_versions import is_legacy
from uplift_nb._frameworks.recorded_job import Arrays, LoaderWorkers, workers_of

# Keras copies its arrays at the start of every `fit`, so a turn gets only this many batches.
MOST_ARRAY_BATCHES, MOST_ARRAY_BYTES = 256, 256e6


def fit_arguments(data: Any) -> dict[str, Any]:
    if isinstance(data, Arrays):
        names = dict(zip(("x", "y", "sample_weight"), data.parts, strict=True))
        return names | {"batch_size": data.batch_size, "shuffle": data.shuffle}
    return {"x": data, "shuffle": False}


def adapt(data: Any) -> Any:
    return data_adapters.get_data_adapter(**fit_arguments(data))


class _FitData(Data):
    backend: KerasBackend

    def iterate(self, made: Any) -> Iterable[Any]:
        return self.backend.batches_of(adapt(made))


class ArrayData(_FitData):
    def __init__(self, arrays: Arrays, backend: KerasBackend) -> None:
        self.backend = backend
        self.batch_size = arrays.batch_size
        self._arrays = arrays
        self._rows = int(keras.tree.flatten(arrays.parts[0])[0].shape[0])
        if not self._rows:
            raise UpliftError("The arrays are empty. Pass some that hold training examples.")
        self.length = -(-self._rows // arrays.batch_size)
        self.first = backend.first_batches(adapt(self._head(4 * arrays.batch_size)))

    def batches(self, batch_size: int | None = None, fewest_batches: int = 8) -> Batches:
        size = batch_size or min(self._arrays.batch_size, self._rows)
        if size > self._rows:
            raise NotRun(f"there are only {self._rows:,} examples.")
        row_bytes = self.first.mean_bytes / self.first.sizes[0]
        batches = max(4, min(MOST_ARRAY_BATCHES, int(MOST_ARRAY_BYTES / row_bytes / size)))
        batches = min(batches, self._rows // size)
        arrays = replace(self._head(batches * size), batch_size=size)
        if batches < fewest_batches:
            times = -(-fewest_batches // batches)
            parts = _each(lambda part: join_batches([part] * times), arrays.parts)
            arrays = replace(arrays, parts=parts)
        return Batches(lambda: arrays, size)

    def lengthened(self, fewest_batches: int) -> Batches:
        return self.batches(fewest_batches=fewest_batches)

    def resized(self, batch_size: int) -> Batches:
        return self.batches(batch_size)

    def notes(self) -> list[str]:
        assumed = (
            f"No `fit` on these arrays was seen, so a batch has the default {self.batch_size}."
        )
        return [assumed] * self._arrays.is_size_assumed

    def _head(self, rows: int) -> Arrays:
        return replace(self._arrays, parts=_each(lambda part: part[:rows], self._arrays.parts))


def _each(change: Any, parts: Any) -> Any:
    return keras.tree.map_structure(lambda part: part if part is None else change(part), parts)


class _Window(keras.utils.PyDataset):  # type: ignore[misc]
    """The user's batches from some index on. It does not tell their loader that an epoch ends."""

    def __init__(
        self, data: "LoaderData", workers: int, fewest_batches: int, *, in_processes: bool = True
    ) -> None:
        loader = data.loader
        super().__init__(
            workers=workers,
            use_multiprocessing=in_processes and data.settings.are_processes,
            max_queue_size=max(data.settings.queue_size, workers),
        )
        self._stands_for, self._first, self._length = loader, data.position, data.length
        # On TensorFlow, Keras begins each `fit` by asking for a few, for their shapes.
        self._known = list(data.known) if data.backend.name == "TensorFlow" else []
        self._spare = data.known[0]
        self._fewest_batches = fewest_batches
        self._is_hurried = False

    @property
    def num_batches(self) -> int | None:
        return self._length and max(self._length, self._fewest_batches)

    def __getitem__(self, index: int) -> Any:
        if self._known:
            return self._known.pop(0)
        if self._is_hurried:
            return self._spare
        index += self._first
        return self._stands_for[index % self._length if self._length else index]

    def hurry(self) -> None:
        """Keras finishes all that it has queued before its workers stop."""
        self._is_hurried = True


class LoaderData(_FitData):
    def __init__(
        self, loader: Any, backend: KerasBackend, batches_read: int, workers: LoaderWorkers | None
    ) -> None:
        self.backend = backend
        self.loader = loader
        self.settings = workers or workers_of(loader, {})
        self.length = len(loader) if is_legacy(loader) else loader.num_batches
        if self.length == 0:
            raise UpliftError("The PyDataset is empty. Pass one that has batches.")
        self.workers = max(self.settings.count, 1)
        self.position = batches_read
        self._was_shuffled = batches_read > 0  # as `fit` does unless told not to
        probes = data_adapters.data_adapter_utils.NUM_BATCHES_FOR_TENSOR_SPEC
        self.known = [loader[index % (self.length or probes)] for index in range(probes)]
        self.first = backend.first_batches(adapt(_Window(self, 1, 4)))

    def batches(self, workers: int | None = None, fewest_batches: int = 256) -> Batches:
        workers = workers or self.workers
        size = max(self.first.sizes)

        def used(batches: int) -> None:
            self.position += batches + 2 * workers + 2

        has_workers = workers > 1 or self.settings.are_processes
        ending_s = self._stopping_s if has_workers and not is_legacy(self.loader) else 0.0
        make = functools.partial(_Window, self, workers, fewest_batches)
        return Batches(make, size, ending_s=ending_s, used=used)

    @functools.cached_property
    def _stopping_s(self) -> float:
        """After each epoch, Keras takes this long to stop workers that have nothing left to do."""
        window = _Window(self, 2, 0, in_processes=False)
        window.hurry()
        adapter = adapt(window)
        adapter.on_epoch_begin()
        began = perf_counter()
        adapter.on_epoch_end()
        return perf_counter() - began

    def lengthened(self, fewest_batches: int) -> Batches:
        return self.batches(fewest_batches=fewest_batches)

    def notes(self) -> list[str]:
        is_new = not self._was_shuffled and self.position <= (self.length or self.position)
        return [UNSEEN if is_new else WARM]
