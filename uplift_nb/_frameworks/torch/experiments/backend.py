"""Waits for PyTorch's steps, and reads its peak of memory."""

from collections.abc import Callable
from typing import Any

import torch

from uplift_nb._experiments.trainer import Backend


def accelerator_in_use() -> Any | None:
    """Its module, such as `torch.cuda`. One that has not been started is left so."""
    if not torch.accelerator.is_available():
        return None
    module = torch.get_device_module()
    return module if getattr(module, "is_initialized", lambda: True)() else None


class TorchBackend(Backend):
    name = "PyTorch"

    def device_wait(self) -> Callable[[Any], object] | None:
        device = accelerator_in_use()
        return (lambda _: device.synchronize()) if device else None

    def has_accelerator(self) -> bool:
        return accelerator_in_use() is not None

    def reset_device_peak(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    def device_peak_bytes(self) -> float | None:
        return float(torch.cuda.max_memory_allocated()) if torch.cuda.is_initialized() else None
