"""The adapter of Keras 3 and of `tf_keras`. Their backend's adapter sees the step itself."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._experiments.facts import CodeFacts
from uplift_nb._experiments.job import Job, JobData, JobModel
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.base import Experiment, Framework
from uplift_nb._frameworks.keras.experiments import borrowing, workers
from uplift_nb._frameworks.keras_versions import is_on_jax
from uplift_nb._frameworks.modules import KERAS
from uplift_nb._frameworks.recorded_job import Arrays, RecordedJob
from uplift_nb._frameworks.tensorflow.code_facts import is_variable_or_graph
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import Role
from uplift_nb._recorder.session import Session

_ROLES: dict[str, Role] = {
    "train_function": "step",
    "train_on_batch": "model",  # whose own code around the step is no work between steps
    **dict.fromkeys(("get_index", "__getitem__"), "worker"),
}
_LAYER_FILE = os.path.join("layers", "layer.py")
_PREPROCESSING_FOLDER = os.path.join("layers", "preprocessing", "")
_PLANS = "uplift_nb._frameworks.keras.experiments.plans"


def _needing_model(instead: str) -> Callable[[Job], str | None]:
    lack = f"needs a compiled Keras model: {instead}"
    return lambda job: None if job.model.kind == "fit" else lack


def _needing_graphs(instead: str) -> Callable[[Job], str | None]:
    lack, lacks_model = "needs Keras on TensorFlow or JAX.", _needing_model(instead)
    return lambda job: lack if job.model.backend.name == "PyTorch" else lacks_model(job)


def _lacks_loader(job: Job) -> str | None:
    return None if job.data.kind == "loader" else "needs a PyDataset."


def _global_objects(heap: Heap) -> list[Any]:
    """Keras makes its global seed generator on first use, and numbers the names of its layers."""
    module = sys.modules.get("keras.src.backend.common.global_state")
    return [vars(module.GLOBAL_STATE_TRACKER)] if module else []


class Keras(Framework):
    name = "Keras"
    modules = KERAS
    experiments = (
        Experiment("parallelism", f"{_PLANS}:workers", _lacks_loader),
        Experiment("graph", f"{_PLANS}:graph", _needing_graphs("pass one.")),
        Experiment("xla", f"{_PLANS}:xla", _needing_graphs("pass one.")),
        Experiment("callbacks", f"{_PLANS}:callbacks"),
        Experiment(
            "steps-per-execution",
            f"{_PLANS}:steps_per_execution",
            _needing_graphs(
                "in a loop of your own, put several steps into one `tf.function`, and time that."
            ),
        ),
        Experiment(
            "mixed-precision",
            f"{_PLANS}:mixed_precision",
            _needing_model("a step of your own may cast by itself, and needs its loss scaled."),
        ),
    )
    code_facts = CodeFacts(
        packages=modules,
        is_inert=is_variable_or_graph,
        wrapper_attributes=("_function",),
        loader_functions=("__getitem__",),
        global_objects=_global_objects,
    )

    def install(self, module: str, session: Session, patches: Patches) -> None:
        from uplift_nb._frameworks.keras import hooks

        install = hooks.install if module == "keras" else hooks.install_legacy
        install(session, patches, sys.modules[module])

    def role_of(self, code: CodeType) -> Role | None:
        if code.co_name == "__call__" and code.co_filename.endswith(_LAYER_FILE):
            return "model"
        if _PREPROCESSING_FOLDER in code.co_filename:
            return "input"
        return _ROLES.get(code.co_name)

    def borrow_model(self, model: Any, data: Any, recorded: RecordedJob | None) -> JobModel | None:
        return borrowing.borrow_model(model, data, recorded)

    def backend_for(self, step: Reachable) -> Backend | None:
        is_own = is_on_jax() and any(comes_from(value, "keras") for _, value in step)
        return borrowing.load_backend("jax") if is_own else None

    def borrow_data(
        self,
        data: Any,
        recorded: RecordedJob | None,
        *,
        for_fit: bool,
        is_pure: Callable[[Any], bool],
    ) -> JobData | None:
        if for_fit:
            return borrowing.borrow_data(data, recorded)
        return borrowing.borrow_slices(data) if isinstance(data, Arrays) else None

    def save_state(self, heap: Heap) -> FrameworkState | None:
        if not is_on_jax():
            return None  # its variables are TensorFlow's
        from uplift_nb._frameworks.keras.experiments.jax_state import JaxState

        return JaxState(heap)

    def closing_input(self) -> AbstractContextManager[Sequence[Any]]:
        return workers.stopped_afterwards()
