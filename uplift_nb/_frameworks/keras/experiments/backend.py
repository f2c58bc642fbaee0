"""What differs between Keras's backends in an experiment."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from uplift_nb._experiments.batches import FirstBatches
from uplift_nb._experiments.trainer import Backend

FIRST_BATCHES = 4


class KerasBackend(Backend, ABC):
    """`adapter` is Keras's own data adapter."""

    @abstractmethod
    def own_function(self, model: Any) -> Any:
        """The model's training function, if running it changes nothing that is not put back."""

    def new_function(self, model: Any) -> Any:
        """One that shares no trace with the model's own. It may set attributes that `fit` sets."""
        model.make_train_function(force=True)
        return model.train_function

    @abstractmethod
    def forces_eager(self, model: Any) -> bool:
        """Whether it runs without a graph even if `run_eagerly` is off."""

    def allowing_graphs(self) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def batches_of(self, adapter: Any) -> Iterable[Any]: ...

    @abstractmethod
    def first_batches(self, adapter: Any) -> FirstBatches: ...
