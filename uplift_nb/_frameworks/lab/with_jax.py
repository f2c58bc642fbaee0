"""The `Backend` for JAX."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import jax
import keras

from uplift_nb._frameworks.lab.first_batches import FirstBatches

FIRST_BATCHES = 4


def waiting() -> Callable[[Any], object] | None:
    wait: Callable[[Any], object] = jax.block_until_ready
    return wait


def own_function(model: Any) -> Any:
    return model.train_function  # it has no state


def new_function(model: Any) -> Any:
    """JAX keeps traces by function, so a new `jit` of the same method would share the user's."""
    step = model.train_step
    vars(model)["train_step"] = lambda *arguments: step(*arguments)
    model.make_train_function(force=True)
    return model.train_function


def has_accelerator() -> bool:
    return bool(jax.default_backend() != "cpu")


def reset_device_peak() -> None:
    """JAX cannot."""


def device_peak_bytes() -> float | None:
    """Its peak is that of the whole process, and would be given to every later arm."""
    return None


def batches_of(adapter: Any) -> Iterable[Any]:
    batches: Iterable[Any] = adapter.get_jax_iterator()
    return batches


class _Repeated(keras.utils.PyDataset):  # type: ignore[misc]
    num_batches = None

    def __init__(self, batches: list[Any]) -> None:
        super().__init__()
        self._batches = batches

    def __getitem__(self, index: int) -> Any:
        return self._batches[index % len(self._batches)]


def first_batches(adapter: Any) -> FirstBatches:
    batches = list(islice(adapter.get_jax_iterator(), FIRST_BATCHES))
    leaves = [jax.tree_util.tree_leaves(batch) for batch in batches]
    sizes = [next((leaf.shape[0] for leaf in some if leaf.shape), 1) for some in leaves]
    byte_count = sum(getattr(leaf, "nbytes", 0) for some in leaves for leaf in some)
    is_last_short = adapter.num_batches == len(batches) > 1 and sizes[-1] < sizes[0]
    whole = len(batches) - is_last_short

    def repeated() -> tuple[Any, float]:
        return _Repeated(batches[:whole]), sum(sizes[:whole]) / whole

    return FirstBatches(sizes, byte_count / len(batches), repeated)
