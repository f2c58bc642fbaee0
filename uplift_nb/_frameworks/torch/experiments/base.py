"""The part of PyTorch's adapter that experiments ask. Importing it imports no framework."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._experiments.facts import CodeFacts
from uplift_nb._experiments.job import Job, JobData, JobModel
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.base import PASS_STEP, Experiment, Framework
from uplift_nb._frameworks.data_loaders import is_data_loader
from uplift_nb._frameworks.recorded_job import RecordedJob

_HERE = "uplift_nb._frameworks.torch.experiments"


def _lacks_loader(job: Job) -> str | None:
    return None if job.data.kind == "dataloader" else "needs a DataLoader."


def _is_tensor(value: Any) -> bool:
    return comes_from(value, "torch") and issubclass(type(value), sys.modules["torch"].Tensor)


def _is_inert(value: Any) -> bool:
    """An iterator that a loader holds is set aside meanwhile."""
    return _is_tensor(value) or type(value).__name__.endswith("DataLoaderIter")


def _concatenate(tensors: Sequence[Any]) -> Any:
    return sys.modules["torch"].cat(tensors)


def _trained_objects(heap: Heap) -> Sequence[Any]:
    """A library's function may hold these where they cannot be followed."""
    if not (torch := sys.modules.get("torch")):
        return ()
    kinds = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, torch.amp.GradScaler
    return heap.instances_of(*kinds, torch.optim.lr_scheduler.LRScheduler)


class TorchExperiments(Framework):
    experiments = (
        Experiment("prefetch", f"{_HERE}.plans:prefetch", _lacks_loader),
        Experiment("parallelism", f"{_HERE}.plans:parallelism", _lacks_loader),
    )
    tuner = Experiment("tune", f"{_HERE}.tuner:tune", _lacks_loader)
    code_facts = CodeFacts(
        packages=("torch",),
        is_inert=_is_inert,
        is_array=_is_tensor,
        concatenate=_concatenate,
        compilers=("torch._dynamo.", "torch._inductor.", "torch._functorch."),
        global_objects=_trained_objects,
    )
    own_profiler = (
        "Use `torch.profiler.profile()` around a few steps, and print its `key_averages().table()`."
    )

    def borrow_model(self, model: Any, data: Any, recorded: RecordedJob | None) -> JobModel | None:
        if isinstance(model, sys.modules["torch"].nn.Module):
            raise UpliftError(f"A torch module alone cannot be trained. {PASS_STEP}")
        return None

    def backend_for(self, step: Reachable) -> Backend | None:
        torch = sys.modules["torch"]
        # A step of another framework may still use PyTorch's data tools.
        kinds = torch.nn.Module, torch.optim.Optimizer
        trains = (
            issubclass(type(value), kinds) or (_is_tensor(value) and value.requires_grad)
            for _, value in step
        )
        if not any(trains):
            return None
        from uplift_nb._frameworks.torch.experiments.backend import TorchBackend

        return TorchBackend()

    def borrow_data(
        self,
        data: Any,
        recorded: RecordedJob | None,
        *,
        for_fit: bool,
        is_pure: Callable[[Any], bool],
    ) -> JobData | None:
        if for_fit or not is_data_loader(data):
            return None
        from uplift_nb._frameworks.torch.experiments.loader_data import borrow_loader

        return borrow_loader(data, is_pure)

    def obstacle_to_training(self, replayed: RecordedJob | None) -> str | None:
        group = sys.modules["torch"].distributed
        if not (group.is_available() and group.is_initialized() and group.get_world_size() > 1):
            return None
        return "This process is one of several that train together, and each step needs them all."

    def save_state(self, heap: Heap) -> FrameworkState:
        from uplift_nb._frameworks.torch.experiments.state import TorchState

        return TorchState(heap)
