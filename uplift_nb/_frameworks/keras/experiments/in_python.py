"""Keras on a backend whose `fit` takes its batches in Python: JAX and PyTorch."""

from itertools import islice
from typing import Any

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


class FetchingInPython(KerasBackend):
    def own_function(self, model: Any) -> Any:
        return model.train_function  # it has no state

    def forces_eager(self, model: Any) -> bool:
        return not model.jit_compile  # the only graph is the compiler's

    def first_batches(self, adapter: Any) -> FirstBatches:
        batches = list(islice(self.batches_of(adapter), FIRST_BATCHES))
        leaves = [[p for p in keras.tree.flatten(batch) if p is not None] for batch in batches]
        sizes = [next((leaf.shape[0] for leaf in some if leaf.shape), 1) for some in leaves]
        byte_count = sum(getattr(leaf, "nbytes", 0) for some in leaves for leaf in some)
        is_last_short = adapter.num_batches == len(batches) > 1 and sizes[-1] < sizes[0]
        whole = len(batches) - is_last_short

        def repeated() -> Batches:
            return Batches(lambda: _Repeated(batches[:whole]), sum(sizes[:whole]) / whole)

        return FirstBatches(sizes, byte_count / len(batches), repeated)
