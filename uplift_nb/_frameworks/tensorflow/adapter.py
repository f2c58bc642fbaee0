"""TensorFlow's adapter."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import CodeType
from typing import Any

from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._core.heap import Heap
from uplift_nb._core.measurements import Stage
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._experiments.job import Job, JobData
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks import allocation_errors
from uplift_nb._frameworks.base import Experiment, Framework
from uplift_nb._frameworks.recorded_job import RecordedJob
from uplift_nb._frameworks.tensorflow.code_facts import CODE_FACTS, is_dataset
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import AsyncDevice, InputProbe, ModelLocation, Role
from uplift_nb._recorder.session import Session

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("_next_internal", "get_next_as_optional", "get_next"), "input"),
    **dict.fromkeys(("_call_flat", "quick_execute"), "step"),
    **dict.fromkeys(("generator_py_func", "generator_next_fn", "_call", "__call__"), "worker"),
}
_PLANS = "uplift_nb._frameworks.tensorflow.experiments"


def _lacks_pipeline(job: Job) -> str | None:
    hint = {
        "arrays": "Arrays in memory have none; `tf.data.Dataset.from_tensor_slices` makes one.",
        "loader": "For a PyDataset, the `parallelism` experiment tries more workers.",
    }.get(job.data.kind, "The `parallelism` and `prefetch` experiments work on your data.")
    return None if job.data.kind == "pipeline" else f"needs a tf.data pipeline. {hint}"


def _lacks_settings(job: Job) -> str | None:
    if job.data.kind != "iterable":
        return _lacks_pipeline(job)
    return (
        "needs a tf.data pipeline or a plain DataLoader. If your batches come from one, pass it as "
        "`dataset`. If not, try the `prefetch` and `parallelism` experiments."
    )


def _lacks_step(job: Job) -> str | None:
    if job.model.kind == "step" and job.model.backend.name == TensorFlow.name:
        return None
    return "needs a TensorFlow step, or a compiled Keras model on TensorFlow or JAX."


class TensorFlow(Framework):
    name = "TensorFlow"
    modules = ("tensorflow",)
    experiments = (
        Experiment("prefetch", f"{_PLANS}.pipeline_plans:prefetch", _lacks_pipeline),
        Experiment("parallelism", f"{_PLANS}.pipeline_plans:parallelism", _lacks_pipeline),
        Experiment("cache", f"{_PLANS}.cache_plan:cache", _lacks_pipeline),
        Experiment(
            "read-vs-decode",
            f"{_PLANS}.stages_plan:read_vs_decode",
            _lacks_pipeline,
            needs_model=False,
        ),
        Experiment("graph", f"{_PLANS}.step_plans:graph", _lacks_step),
        Experiment("xla", f"{_PLANS}.step_plans:xla", _lacks_step),
    )
    tuner = Experiment("tune", f"{_PLANS}.tuning.tuner:tune", _lacks_settings)
    code_facts = CODE_FACTS

    def install(self, module: str, session: Session, patches: Patches) -> None:
        from uplift_nb._frameworks.tensorflow import hooks

        hooks.install(session, patches)

    def input_probe(self, stand_in: Stage | None) -> InputProbe:
        from uplift_nb._frameworks.tensorflow.tfdata.pipelines import RunPipelines

        return RunPipelines(stand_in)

    def device_fence(self) -> AsyncDevice | None:
        from uplift_nb._frameworks.tensorflow import async_device

        return async_device.find()

    def locate_default(self) -> ModelLocation | None:
        from uplift_nb._frameworks.tensorflow import placement

        return placement.locate(())

    def read_out_of_memory(self, error: BaseException, on_cpu: bool) -> OutOfMemory | None:
        if type(error).__name__ not in ("ResourceExhaustedError", "InternalError"):
            return None
        found = allocation_errors.read(str(error))
        device = re.search(r"device:GPU:(\d+) (?:by allocator|in order to)", str(error))
        number = int(device[1]) if device else None
        return found and replace(found, on_host=found.on_host or on_cpu, allocator=number)

    def role_of(self, code: CodeType) -> Role | None:
        return _ROLES.get(code.co_name)

    def survey(self) -> Placement:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        import tensorflow as tf

        from uplift_nb._frameworks.tensorflow.placement import obstacle

        seen = len(tf.config.list_physical_devices("GPU"))
        return Placement("TensorFlow", "gpu" if seen else "cpu", seen=seen, obstacle=obstacle())

    def backend_for(self, step: Reachable) -> Backend:
        from uplift_nb._frameworks.tensorflow.experiments.backend import TensorFlowBackend

        return TensorFlowBackend()

    def borrow_data(
        self,
        data: Any,
        recorded: RecordedJob | None,
        *,
        for_fit: bool,
        is_pure: Callable[[Any], bool],
    ) -> JobData | None:
        if not is_dataset(data):
            return None
        from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import borrow_pipeline

        return borrow_pipeline(data, recorded, is_pure)

    def obstacle_to_training(self, replayed: RecordedJob | None) -> str | None:
        from uplift_nb._frameworks.tensorflow.distribute import strategies

        return strategies.obstacle(replayed.log if replayed else None)

    def save_state(self, heap: Heap) -> FrameworkState:
        from uplift_nb._frameworks.tensorflow.experiments.state import TensorFlowState

        return TensorFlowState(heap)

    def closing_input(self) -> AbstractContextManager[Sequence[Any]]:
        from uplift_nb._frameworks.tensorflow.tfdata.iterators import closed_afterwards

        return closed_afterwards()
