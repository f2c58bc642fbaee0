"""Trains for one turn: under Keras's own `fit`, or by calling the user's step."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.arms import Pace, Turn
from uplift_nb._experiments.stopwatch import Stopwatch
from uplift_nb._frameworks.keras_versions import batches_per_call, keras_of, method_cell
from uplift_nb._frameworks.lab.backends import backend, tensorflow
from uplift_nb._frameworks.lab.supply import Supply

# What `fit` sets on a model, and what we set for an arm.
_MODEL_ATTRIBUTES = (
    *("history", "stop_training", "train_function", "_eval_epoch_iterator", "_initial_epoch"),
    *("_jit_compile", "_run_eagerly", "steps_per_execution"),
    *("train_step", "_jax_state", "_jax_state_synced"),
)


@dataclass
class Trainer:
    pause_s: float = 0.0  # after each step, in place of callbacks
    eagerly: bool | None = None  # for all of the user's `tf.function`s
    # Of the step before the latest. Waiting for that leaves the device busy, as it is in training.
    _result: Any = field(default=None, init=False)

    def run(self, supply: Supply, pace: Pace) -> Turn:
        wait = backend().waiting()
        finish = (lambda: wait(self._result)) if wait else None
        watch = Stopwatch(pace, whole=supply.whole, finish=finish)
        with _run_eagerly(self.eagerly):
            while not watch.has_enough:
                seen = watch.steps_seen
                with supply.opened() as data:
                    is_stopped = self._pass(data, watch)
                supply.used((watch.steps_seen - seen) * self.batches_per_call)
                if not is_stopped:
                    watch.ran_out()
                    if watch.steps_seen - seen < 2:
                        raise UpliftError("A pass has too few batches to be timed. Pass more data.")
        turn = watch.turn(supply.examples, self.batches_per_call)
        self._result = None
        return turn

    @property
    def batches_per_call(self) -> int:
        return 1

    def _pass(self, data: Any, watch: Stopwatch) -> bool:
        """Returns whether the stopwatch ended it, and not the data."""
        raise NotImplementedError

    def _stepped(self, watch: Stopwatch) -> bool:
        if self.pause_s:
            time.sleep(self.pause_s * self.batches_per_call)
        return watch.step_ended()


@dataclass
class StepTrainer(Trainer):
    step: Callable[[Any], object] = lambda batch: None
    as_dataset: Callable[[Any], Any] = lambda data: data

    def _pass(self, data: Any, watch: Stopwatch) -> bool:
        batches = iter(self.as_dataset(data))
        watch.pass_begins()
        for batch in batches:
            self.step(batch)
            if self._stepped(watch):
                return True
        return False


@dataclass
class KerasTrainer(Trainer):
    model: Any = None
    class_weight: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # in place of the model's own
    policies: Mapping[Any, Any] = field(default_factory=dict)  # dtype policies, by layer
    function: Any = None  # made on first use, unless the model's own will do

    @property
    def batches_per_call(self) -> int:
        return int(self.settings.get("steps_per_execution", batches_per_call(self.model)))

    def _pass(self, data: Any, watch: Stopwatch) -> bool:
        model, state = self.model, vars(self.model)
        is_first, latest = True, None

        def timed(*args: Any) -> Any:
            nonlocal is_first, latest
            if is_first:
                is_first = False
                watch.pass_begins()
            logs = self.function(*args)
            # JAX gives the state too, which the next step takes over.
            self._result, latest = latest, logs[0] if isinstance(logs, tuple) else None
            state["stop_training"] = self._stepped(watch)
            return logs

        with self._set_up():
            self.function = self.function or backend().new_function(model)
            self._install(timed)
            # A subclass's `fit`, or an autologger's wrapper, may add callbacks and open runs.
            fit = method_cell(keras_of(model), "fit").cell_contents
            fit(model, **self._arguments(data), class_weight=self.class_weight, verbose=0)
            return bool(state["stop_training"])

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        state = vars(self.model)
        with ExitStack() as stack:
            stack.enter_context(_kept(state, _MODEL_ATTRIBUTES))
            state.update(self.settings, _initial_epoch=None)
            for layer, policy in self.policies.items():
                stack.enter_context(_kept(vars(layer), ("_dtype_policy",)))
                vars(layer)["_dtype_policy"] = policy
            yield

    def _install(self, function: Callable[..., Any]) -> None:
        vars(self.model)["train_function"] = function

    def _arguments(self, data: Any) -> dict[str, Any]:
        from uplift_nb._frameworks.lab.keras_data import fit_arguments

        return fit_arguments(data)


@contextmanager
def _kept(state: dict[str, Any], keys: tuple[str, ...]) -> Iterator[None]:
    saved = {key: state[key] for key in keys if key in state}
    try:
        yield
    finally:
        state.update(saved)
        for key in set(keys) - set(saved):
            state.pop(key, None)


@contextmanager
def _run_eagerly(eagerly: bool | None) -> Iterator[None]:
    tf = tensorflow()
    if eagerly is None or not tf:
        yield
        return
    before = tf.config.functions_run_eagerly()
    try:
        tf.config.run_functions_eagerly(eagerly)
        yield
    finally:
        tf.config.run_functions_eagerly(before)
