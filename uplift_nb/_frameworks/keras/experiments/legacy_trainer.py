"""Trains for one turn under the `fit` of Keras 2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from uplift_nb._frameworks.keras.experiments.data import adapt
from uplift_nb._frameworks.keras.experiments.trainer import KerasTrainer
from uplift_nb._frameworks.keras_versions import batches_per_call, is_loader
from uplift_nb._frameworks.tensorflow.code_facts import is_dataset

# What `fit` sets on a model, and what we set for an arm.
_MODEL_ATTRIBUTES = (
    *("history", "stop_training", "train_function", "train_tf_function", "_training_state"),
    *("_jit_compile", "_run_eagerly", "_autotune_steps_per_execution"),
)
# Keras 2 wants to be told the length of data that does not know its own.
_ENDLESS = 2**31 - 1


class LegacyTrainer(KerasTrainer):
    """A model counts what is assigned to it, for its checkpoints, so `vars` is not written to."""

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        model, state = self.model, vars(self.model)
        saved = {key: state[key] for key in _MODEL_ATTRIBUTES if key in state}
        usual_batches = batches_per_call(model)
        try:
            # With a `_training_state`, `fit` would take its place from the user's backup.
            ours = {"_training_state": None, "_autotune_steps_per_execution": False}
            for key, value in {**ours, **self.settings}.items():
                setattr(model, key, value)
            yield
        finally:
            model.steps_per_execution = usual_batches
            for key in _MODEL_ATTRIBUTES:
                if key in saved:
                    setattr(model, key, saved[key])
                elif key in state:
                    delattr(model, key)

    def _install(self, function: Callable[..., Any]) -> None:
        self.model.train_function = function

    def _arguments(self, data: Any) -> dict[str, Any]:
        if is_loader(data):
            # Keras 2 would leave its own workers running when a turn ends.
            batches: Any = self.backend.batches_of(adapt(data))
            batches._made_from = data
            return {"x": batches, "steps_per_epoch": data.num_batches or _ENDLESS}
        if is_dataset(data) and data.cardinality() < 0:
            return {"x": data, "steps_per_epoch": _ENDLESS}
        return super()._arguments(data)
