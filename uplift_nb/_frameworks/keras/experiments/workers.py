"""Keras leaves a `PyDataset`'s workers running when `fit` stops early."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from uplift_nb._recorder.patching import Function, Patches


@contextmanager
def stopped_afterwards() -> Iterator[Sequence[Any]]:
    module = sys.modules.get("keras.src.trainers.data_adapters.py_dataset_adapter")
    started: list[Any] = []

    def noting(start: Function) -> Function:
        def wrapper(enqueuer: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(enqueuer.py_dataset, "hurry"):  # ours
                started.append(enqueuer)
            return start(enqueuer, *args, **kwargs)

        return wrapper

    try:
        with Patches() as patches:
            if module:
                patches.wrap(module.PyDatasetEnqueuer, "start", noting)
            yield ()
    finally:
        for enqueuer in started:
            enqueuer.py_dataset.hurry()
            enqueuer.stop()
