"""Checks a Keras model, or the data that only `fit` takes. Importing this imports no framework."""

from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._experiments.arms import Context
from uplift_nb._experiments.batches import Data
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import Reachable, find_reachable
from uplift_nb._experiments.job import JobData, JobModel
from uplift_nb._experiments.trainer import Backend, Trainer
from uplift_nb._frameworks.keras.experiments.backend import KerasBackend
from uplift_nb._frameworks.keras_versions import (
    backend_of,
    is_compiled,
    is_legacy,
    is_loader,
    is_model,
    is_on_jax,
    keras_of,
)
from uplift_nb._frameworks.recorded_job import Arrays, RecordedJob, as_trained

# The user's methods that Keras calls by itself.
_KERAS_METHODS = (
    *("train_step", "compute_loss", "compute_metrics", "metrics"),
    *("update_state", "result", "reset_state", "update_step"),
)
# A run with more XLA compiles than this met new shapes, which its function has compiled by now.
_FEW_COMPILES = 3


def load_backend(name: str) -> KerasBackend:
    if name == "jax":
        from uplift_nb._frameworks.keras.experiments.on_jax import OnJax

        return OnJax()
    from uplift_nb._frameworks.keras.experiments.on_tensorflow import OnTensorFlow

    return OnTensorFlow()


def borrow_model(model: Any, recorded: RecordedJob | None) -> JobModel | None:
    if not is_model(model):
        if comes_from(model, "keras", "tf_keras") and isinstance(
            model, keras_of(model).layers.Layer
        ):
            raise UpliftError(
                f"A {type(model).__name__} cannot be trained. Pass `model`: a compiled Keras model."
            )
        return None
    if backend_of(model) not in ("tensorflow", "jax"):
        raise UpliftError("Experiments need Keras on its TensorFlow or its JAX backend.")
    if is_legacy(model) and is_on_jax():
        raise UpliftError(
            "The model is one of `tf_keras`, and Keras 3 is set to JAX in the same process. Start "
            "it with KERAS_BACKEND=tensorflow to run experiments on this model."
        )
    if not is_compiled(model) or getattr(model, "optimizer", None) is None:
        raise UpliftError(
            "The model is not compiled. Call `model.compile(...)` first, or pass the function "
            "that trains it as `model=lambda batch: train_step(*batch)`."
        )
    backend = load_backend(backend_of(model))

    def make_trainer(run: Run | None) -> Trainer:
        from uplift_nb._frameworks.keras.experiments.legacy_trainer import LegacyTrainer
        from uplift_nb._frameworks.keras.experiments.trainer import KerasTrainer

        recompiles = run and sum(each.kind == "xla" for each in run.compiles) > _FEW_COMPILES
        return (LegacyTrainer if is_legacy(model) else KerasTrainer)(
            model=model,
            backend=backend,
            step=None if recompiles else backend.own_function(model),
            class_weight=recorded and recorded.class_weight,
        )

    roots = [model, model.optimizer, model.loss, *model.metrics]
    return JobModel("fit", model, find_reachable(roots, _KERAS_METHODS), backend, make_trainer)


def borrow_data(data: Any, recorded: RecordedJob | None) -> JobData | None:
    if isinstance(data, tuple) and 0 < len(data) <= 3:
        data = as_trained(data)

    def open_data(context: Context, backend: Backend, run: Run | None) -> Data:
        from uplift_nb._frameworks.keras.experiments.data import ArrayData, LoaderData

        assert isinstance(backend, KerasBackend)
        if isinstance(data, Arrays):
            return ArrayData(data, backend)
        workers = recorded.workers if recorded else None
        return LoaderData(data, backend, run.step_count if run else 0, workers)

    if isinstance(data, Arrays):
        return JobData("arrays", data, Reachable(), open_data)
    return JobData("loader", data, find_reachable([data]), open_data) if is_loader(data) else None
