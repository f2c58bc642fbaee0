"""Checks a Keras model, or the data that only `fit` takes. Importing this imports no framework."""

from typing import Any

import numpy as np

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._experiments import parts
from uplift_nb._experiments.arms import Context
from uplift_nb._experiments.batches import Data
from uplift_nb._experiments.borrowing.kinds import comes_from
from uplift_nb._experiments.borrowing.reachable import Reachable, find_reachable
from uplift_nb._experiments.iterables import IterableData
from uplift_nb._experiments.job import JobData, JobModel
from uplift_nb._experiments.trainer import Backend, StepTrainer, Trainer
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
from uplift_nb._frameworks.modules import KERAS
from uplift_nb._frameworks.recorded_job import (
    Arrays,
    RecordedJob,
    as_trained,
    is_arrays,
    trains_by_batch,
)

# The user's methods that Keras calls by itself.
_KERAS_METHODS = (
    *("train_step", "compute_loss", "compute_metrics", "metrics"),
    *("update_state", "result", "reset_state", "update_step"),
)
# A run with more XLA compiles than this met new shapes, which its function has compiled by now.
_FEW_COMPILES = 3
MOST_SLICES = 256


def load_backend(name: str) -> KerasBackend:
    if name == "jax":
        from uplift_nb._frameworks.keras.experiments.on_jax import OnJax

        return OnJax()
    if name == "torch":
        from uplift_nb._frameworks.keras.experiments.on_torch import OnTorch

        return OnTorch()
    from uplift_nb._frameworks.keras.experiments.on_tensorflow import OnTensorFlow

    return OnTensorFlow()


def borrow_model(model: Any, data: Any, recorded: RecordedJob | None) -> JobModel | None:
    if not is_model(model):
        if comes_from(model, *KERAS) and isinstance(model, keras_of(model).layers.Layer):
            raise UpliftError(
                f"A {type(model).__name__} cannot be trained. Pass `model`: a compiled Keras model."
            )
        return None
    if backend_of(model) not in ("tensorflow", "jax", "torch"):
        raise UpliftError("Experiments need Keras on TensorFlow, JAX or PyTorch.")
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
    reachable = find_reachable([model, model.optimizer, model.loss, *model.metrics], _KERAS_METHODS)
    backend = load_backend(backend_of(model))
    if trains_by_batch(data):
        return _borrow_by_batch(model, reachable, backend)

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

    return JobModel("fit", model, reachable, backend, make_trainer)


def _borrow_by_batch(model: Any, reachable: Reachable, backend: Backend) -> JobModel:
    is_on_torch = backend_of(model) == "torch"

    def step(batch: Any) -> None:
        batch = batch if is_on_torch else parts.map_parts(np.asarray, batch)
        model.train_on_batch(*keras_of(model).utils.unpack_x_y_sample_weight(batch))

    return JobModel("step", model, reachable, backend, lambda run: StepTrainer(step=step))


def borrow_slices(arrays: Arrays) -> JobData:
    """The arrays that `fit` was given, as batches for a step."""
    given = tuple(part for part in arrays.parts if part is not None)
    rows, size = parts.count_examples(given) or 0, arrays.batch_size
    starts = range(0, min(max(rows - size + 1, 1), MOST_SLICES * size), size)
    batches = [parts.take_rows(given, slice(start, start + size)) for start in starts]
    return JobData(
        "arrays", arrays, Reachable(), lambda context, *_: IterableData(batches, context)
    )


def borrow_data(data: Any, recorded: RecordedJob | None) -> JobData | None:
    if is_arrays(data):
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
