"""Keras on PyTorch."""

from collections.abc import Iterable
from typing import Any

from uplift_nb._frameworks.keras.experiments.in_python import FetchingInPython
from uplift_nb._frameworks.torch.experiments.backend import TorchBackend


class OnTorch(TorchBackend, FetchingInPython):
    def batches_of(self, adapter: Any) -> Iterable[Any]:
        batches: Iterable[Any] = adapter.get_torch_dataloader()
        return batches
