"""Keras on JAX."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import jax
import keras

from uplift_nb._experiments.batches import Batches, FirstBatches
from uplift_nb._frameworks.keras.experiments.backend import FIRST_BATCHES, KerasBackend


class _Repeated(keras.utils.PyDataset):  # type: ignore[misc]
    num_batches = None

    def __init__(self, batches: list[Any]) -> None:
        super().__init__()
        self._batches = batches

    def __getitem__(self, index: int) -> Any:
        return self._batches[index % len(self._batches)]


class OnJax(KerasBackend):
    """It gives no peak of memory: JAX cannot reset its own, so every later arm would get it."""

    name = "JAX"

    def device_wait(self) -> Callable[[Any], object]:
        wait: Callable[[Any], object] = jax.block_until_ready
        return wait

    def has_accelerator(self) -> bool:
        return bool(jax.default_backend() != "cpu")

    def own_function(self, model: Any) -> Any:
        return model.train_function  # it has no state

    def new_function(self, model: Any) -> Any:
        """JAX keeps traces by function, so a new `jit` of the same method shares the user's."""
        step = model.train_step
        vars(model)["train_step"] = lambda *arguments: step(*arguments)
        return super().new_function(model)

    def forces_eager(self, model: Any) -> bool:
        return not model.jit_compile  # the only graph is XLA's

    def batches_of(self, adapter: Any) -> Iterable[Any]:
        batches: Iterable[Any] = adapter.get_jax_iterator()
        return batches

    def first_batches(self, adapter: Any) -> FirstBatches:
        batches = list(islice(adapter.get_jax_iterator(), FIRST_BATCHES))
        leaves = [jax.tree_util.tree_leaves(batch) for batch in batches]
        sizes = [next((leaf.shape[0] for leaf in some if leaf.shape), 1) for some in leaves]
        byte_count = sum(getattr(leaf, "nbytes", 0) for some in leaves for leaf in some)
        is_last_short = adapter.num_batches == len(batches) > 1 and sizes[-1] < sizes[0]
        whole = len(batches) - is_last_short

        def repeated() -> Batches:
            return Batches(lambda: _Repeated(batches[:whole]), sum(sizes[:whole]) / whole)

        return FirstBatches(sizes, byte_count / len(batches), repeated)
