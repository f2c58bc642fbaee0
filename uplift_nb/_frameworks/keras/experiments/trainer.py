"""Trains for one turn under Keras's own `fit`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from uplift_nb._experiments.stopwatch import Stopwatch
from uplift_nb._experiments.trainer import Trainer
from uplift_nb._frameworks.keras.experiments.backend import KerasBackend
from uplift_nb._frameworks.keras.experiments.data import fit_arguments
from uplift_nb._frameworks.keras_versions import batches_per_call, keras_of, method_cell

# What `fit` sets on a model, and what we set for an arm.
_MODEL_ATTRIBUTES = (
    *("history", "stop_training", "train_function", "_eval_epoch_iterator", "_initial_epoch"),
    *("_jit_compile", "_run_eagerly", "steps_per_execution"),
    *("train_step", "_jax_state", "_jax_state_synced"),
)


@dataclass(kw_only=True)
class KerasTrainer(Trainer):
    """`step` is the training function. It is made on first use, unless the model's own will do."""

    model: Any
    backend: KerasBackend
    class_weight: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # in place of the model's own
    policies: Mapping[Any, Any] = field(default_factory=dict)  # dtype policies, by layer

    @property
    def batches_per_call(self) -> int:
        return int(self.settings.get("steps_per_execution", batches_per_call(self.model)))

    def retraced(self, **changes: Any) -> "KerasTrainer":
        return replace(self, step=None, **changes)

    def _pass(self, data: Any, watch: Stopwatch) -> bool:
        model, state = self.model, vars(self.model)
        is_first, latest = True, None

        def timed(*args: Any) -> Any:
            nonlocal is_first, latest
            if is_first:
                is_first = False
                watch.pass_begins()
            logs = self.step(*args)
            # JAX gives the state too, which the next step takes over.
            self._result, latest = latest, logs[0] if isinstance(logs, tuple) else None
            state["stop_training"] = self._end_step(watch)
            return logs

        with self._set_up():
            self.step = self.step or self.backend.new_function(model)
            self._install(timed)
            # A subclass's `fit`, or an autologger's wrapper, may add callbacks and open runs.
            fit = method_cell(keras_of(model), "fit").cell_contents
            fit(model, **self._arguments(data), class_weight=self.class_weight, verbose=0)
            return bool(state["stop_training"])

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        state = vars(self.model)
        with ExitStack() as stack:
            stack.enter_context(_restoring(state, _MODEL_ATTRIBUTES))
            state.update(self.settings, _initial_epoch=None)
            for layer, policy in self.policies.items():
                stack.enter_context(_restoring(vars(layer), ("_dtype_policy",)))
                vars(layer)["_dtype_policy"] = policy
            yield

    def _install(self, function: Callable[..., Any]) -> None:
        vars(self.model)["train_function"] = function

    def _arguments(self, data: Any) -> dict[str, Any]:
        return fit_arguments(data)


@contextmanager
def _restoring(state: dict[str, Any], keys: tuple[str, ...]) -> Iterator[None]:
    saved = {key: state[key] for key in keys if key in state}
    try:
        yield
    finally:
        state.update(saved)
        for key in set(keys) - set(saved):
            state.pop(key, None)
