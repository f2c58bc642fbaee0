"""Keras on JAX."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from uplift_nb._frameworks.keras.experiments.in_python import FetchingInPython


class OnJax(FetchingInPython):
    """It gives no peak of memory: JAX cannot reset its own, so every later arm would get it."""

    name = "JAX"

    def device_wait(self) -> Callable[[Any], object]:
        wait: Callable[[Any], object] = jax.block_until_ready
        return wait

    def has_accelerator(self) -> bool:
        return bool(jax.default_backend() != "cpu")

    def new_function(self, model: Any) -> Any:
        """JAX keeps traces by function, so a new `jit` of the same method shares the user's."""
        step = model.train_step
        vars(model)["train_step"] = lambda *arguments: step(*arguments)
        return super().new_function(model)

    def batches_of(self, adapter: Any) -> Iterable[Any]:
        batches: Iterable[Any] = adapter.get_jax_iterator()
        return batches
