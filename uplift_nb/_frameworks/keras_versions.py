"""What differs between Keras 3 and Keras 2, which is `tf_keras`. One process may use both.

Nothing here imports either.
"""

import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from uplift_nb._core.source import module_of
from uplift_nb._frameworks.modules import KERAS

_legacy: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def is_legacy(value: Any) -> bool:
    if (kind := type(value)) not in _legacy:
        _legacy[kind] = any(module_of(base).startswith("tf_keras.") for base in kind.__mro__)
    return _legacy[kind]


def keras_of(value: Any) -> Any:
    return sys.modules["tf_keras" if is_legacy(value) else "keras"]


@functools.cache
def method_cell(keras: Any, name: str) -> CellType:
    """Holds Keras's own `fit` or `predict`, beneath every wrapper of other libraries.

    Keras decorates both to shorten tracebacks, and each call passes through that decorator's cell.
    """
    decorators = vars(sys.modules[f"{keras.__name__}.src.utils.traceback_utils"])
    homes = {f"{kind.__module__}.{kind.__qualname__}.{name}" for kind in keras.Model.__mro__}

    def candidates() -> Iterator[Any]:
        yield getattr(keras.Model, name)
        yield from gc.get_referrers(decorators)  # slow, and needed only if it has been wrapped

    for found in candidates():
        if type(found) is FunctionType and found.__globals__ is decorators and found.__closure__:
            inner = inspect.unwrap(found.__closure__[0].cell_contents)
            if type(inner) is FunctionType and f"{inner.__module__}.{inner.__qualname__}" in homes:
                return found.__closure__[0]
    raise LookupError(f"Keras's own `{name}` was not found")


def backend_of(model: Any) -> str:
    return str(keras_of(model).backend.backend())


def is_on_jax() -> bool:
    keras: Any = sys.modules.get("keras")
    return bool(keras and hasattr(keras, "ops") and keras.backend.backend() == "jax")


def find_loaded() -> list[Any]:
    """Those of the two packages that the user has imported."""
    return list(filter(None, map(sys.modules.get, KERAS)))


def is_model(value: Any) -> bool:
    return any(isinstance(value, keras.Model) for keras in find_loaded())


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "_is_compiled" if is_legacy(model) else "compiled", False))


def is_loader(data: Any) -> bool:
    """A `PyDataset`, or the `Sequence` that came before it."""
    utils = [getattr(keras, "utils", None) for keras in find_loaded()]
    return any(issubclass(type(data), getattr(module, "Sequence", ())) for module in utils)


def batches_per_call(model: Any) -> int:
    count: Any = getattr(model, "steps_per_execution", None)
    return 1 if count is None else int(count.numpy() if is_legacy(model) else count)


def examples_this_epoch(model: Any) -> float | None:
    """Keras's own `train_step` weights the running loss by the size of each batch."""
    own = keras_of(model).Model
    if type(model).train_step is not own.train_step:
        return None
    if not is_legacy(model):
        tracker = getattr(model, "_loss_tracker", None)
        return None if tracker is None else _in_this_process(tracker.count.value)
    if type(model).compute_loss is not own.compute_loss:
        return None
    return _in_this_process(model.compiled_loss._total_loss_mean.count)


def _in_this_process(count: Any) -> float:
    """Reading a strategy's variable itself would wait for all other workers to do the same."""
    parts = getattr(count, "_values", None)
    return float(count) if parts is None else sum(float(part.numpy()) for part in parts)
