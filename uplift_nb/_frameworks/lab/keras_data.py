"""Data that `fit` takes and that is no tf.data pipeline: arrays, and a `PyDataset`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras.src.trainers import data_adapters

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.arms import NotRun
from uplift_nb._frameworks.keras_versions import is_legacy
from uplift_nb._frameworks.lab.backends import backend, is_jax
from uplift_nb._frameworks.lab.first_batches import FirstBatches
from uplift_nb._frameworks.lab.supply import UNSEEN, WARM, Supply
from uplift_nb._frameworks.subject import Arrays, Workers, workers_of

# Keras copies its arrays at the start of every `fit`, so a turn gets only this many batches.
MOST_ARRAY_BATCHES, MOST_ARRAY_BYTES = 256, 256e6


def fit_arguments(data: Any) -> dict[str, Any]:
    if isinstance(data, Arrays):
        names = dict(zip(("x", "y", "sample_weight"), data.parts, strict=True))
        return names | {"batch_size": data.batch_size, "shuffle": data.shuffle}
    return {"x": data, "shuffle": False}


def batches_of(data: Any) -> Iterable[Any]:
    """As Keras hands them to the step."""
    return backend().batches_of(data_adapters.get_data_adapter(**fit_arguments(data)))


def _first_batches(data: Any) -> FirstBatches:
    return backend().first_batches(data_adapters.get_data_adapter(**fit_arguments(data)))


class ArrayData:
    def __init__(self, arrays: Arrays) -> None:
        self.batch_size = arrays.batch_size
        self._arrays = arrays
        self._rows = int(keras.tree.flatten(arrays.parts[0])[0].shape[0])
        if not self._rows:
            raise UpliftError("The arrays are empty. Pass some that hold training examples.")
        self.length: int | None = -(-self._rows // arrays.batch_size)
        self.first = _first_batches(self._head(4 * arrays.batch_size))

    def supply(self, batch_size: int | None = None, fewest_batches: int = 8) -> Supply:
        size = batch_size or min(self.batch_size, self._rows)
        if size > self._rows:
            raise NotRun(f"there are only {self._rows:,} examples.")
        row_bytes = self.first.mean_bytes / self.first.sizes[0]
        batches = max(4, min(MOST_ARRAY_BATCHES, int(MOST_ARRAY_BYTES / row_bytes / size)))
        batches = min(batches, self._rows // size)
        arrays = replace(self._head(batches * size), batch_size=size)
        if batches < fewest_batches:
            times = -(-fewest_batches // batches)
            parts = _each(lambda part: np.concatenate([part] * times), arrays.parts)
            arrays = replace(arrays, parts=parts)
        return Supply(lambda: arrays, size)

    def notes(self) -> list[str]:
        return []

    def _head(self, rows: int) -> Arrays:
        return replace(self._arrays, parts=_each(lambda part: part[:rows], self._arrays.parts))


def _each(change: Any, parts: Any) -> Any:
    return keras.tree.map_structure(lambda part: part if part is None else change(part), parts)


class _Window(keras.utils.PyDataset):  # type: ignore[misc]
    """The user's batches from some index on. It does not tell their loader that an epoch ends."""

    def __init__(self, data: "LoaderData", workers: int, fewest_batches: int) -> None:
        loader = data.loader
        super().__init__(
            workers=workers,
            use_multiprocessing=data.settings.are_processes,
            max_queue_size=max(data.settings.queue_size, workers),
        )
        self._stands_for, self._first, self._length = loader, data.position, data.length
        # On TensorFlow, Keras begins each `fit` by asking for a few, for their shapes.
        self._known = [] if is_jax() else list(data.known)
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


class LoaderData:
    def __init__(self, loader: Any, batches_read: int, workers: Workers | None = None) -> None:
        self.loader = loader
        self.settings = workers or workers_of(loader, {})
        self.length: int | None = len(loader) if is_legacy(loader) else loader.num_batches
        if self.length == 0:
            raise UpliftError("The PyDataset is empty. Pass one that has batches.")
        self.workers = max(self.settings.count, 1)
        self.position = batches_read
        self._was_shuffled = batches_read > 0  # as `fit` does unless told not to
        probes = data_adapters.data_adapter_utils.NUM_BATCHES_FOR_TENSOR_SPEC
        self.known = [loader[index % (self.length or probes)] for index in range(probes)]
        self.first = _first_batches(_Window(self, 1, 4))

    def supply(self, workers: int | None = None, fewest_batches: int = 256) -> Supply:
        workers = workers or self.workers
        size = max(self.first.sizes)

        def used(batches: int) -> None:
            self.position += batches + 2 * workers + 2

        return Supply(lambda: _Window(self, workers, fewest_batches), size, used=used)

    def notes(self) -> list[str]:
        is_new = not self._was_shuffled and self.position <= (self.length or self.position)
        return [UNSEEN if is_new else WARM]
