"""What experiments need of TensorFlow or of JAX. Neither is imported before the user has."""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from uplift_nb._frameworks.keras_versions import is_loader
from uplift_nb._frameworks.lab.first_batches import FirstBatches


class Backend(Protocol):
    def waiting(self) -> Callable[[Any], object] | None:
        """Where steps are asynchronous: what waits for the one that gave this result."""

    def own_function(self, model: Any) -> Any:
        """The model's training function, if running it changes nothing that is not put back."""

    def new_function(self, model: Any) -> Any:
        """One that shares no trace with the model's own. It may set attributes that `fit` sets."""

    def has_accelerator(self) -> bool: ...
    def reset_device_peak(self) -> None: ...
    def device_peak_bytes(self) -> float | None: ...
    def batches_of(self, adapter: Any) -> Iterable[Any]: ...
    def first_batches(self, adapter: Any) -> FirstBatches: ...


def tensorflow() -> Any:
    return sys.modules.get("tensorflow")


def is_jax() -> bool:
    keras: Any = sys.modules.get("keras")
    return bool(keras and hasattr(keras, "ops") and keras.backend.backend() == "jax")


def is_keras(value: Any, kind: str) -> bool:
    """Of either version."""
    if kind == "utils.PyDataset":
        return is_loader(value)
    modules = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    return any(isinstance(value, operator.attrgetter(kind)(keras)) for keras in modules)


def is_dataset(value: Any) -> bool:
    return bool(tensorflow() and isinstance(value, tensorflow().data.Dataset))


def backend() -> Backend:
    if is_jax():
        from uplift_nb._frameworks.lab import with_jax

        return with_jax
    from uplift_nb._frameworks.lab import with_tensorflow

    return with_tensorflow
