"""Batches for one arm."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from uplift_nb._frameworks.lab.backends import tensorflow
from uplift_nb._frameworks.lab.first_batches import FirstBatches
from uplift_nb._recorder.patching import Function, Patches

WARM = (
    "Warm: the arms read data that may have been read before, so slow storage can look faster "
    "than it is."
)
UNSEEN = "Each turn read data that neither the recorded run nor an earlier turn had read."


@dataclass(frozen=True)
class Supply:
    make: Callable[[], Any]  # a dataset, a `PyDataset` or `Arrays`, for one pass
    examples: float  # in a batch
    whole: bool = False  # a pass has to be timed from its beginning to its end
    used: Callable[[int], None] = lambda batches: None
    inspect: Callable[[Any], None] | None = None  # is shown the iterator before it is closed

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with _iterators_closed() as iterators, _workers_stopped():
            yield self.make()
            if self.inspect and iterators:
                self.inspect(iterators[0])


class Data(Protocol):
    """The user's data, of whatever kind."""

    first: FirstBatches
    length: int | None  # batches in a pass

    def supply(self) -> Supply:
        """As it stands."""

    def notes(self) -> list[str]:
        """What the reader should know about how it was read."""


def _iterators_closed() -> AbstractContextManager[list[Any]]:
    if not tensorflow():
        return nullcontext([])
    from uplift_nb._frameworks.tensorflow.tfdata.iterators import closed_afterwards

    return closed_afterwards()


@contextmanager
def _workers_stopped() -> Iterator[None]:
    """Keras leaves a `PyDataset`'s workers running when `fit` stops early."""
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
            yield
    finally:
        for enqueuer in started:
            enqueuer.py_dataset.hurry()
            enqueuer.stop()
