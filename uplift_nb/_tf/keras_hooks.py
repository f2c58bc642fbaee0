"""Reports the course of `fit`. It adds no callback, which would change how Keras runs others."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from threading import get_ident
from time import perf_counter
from typing import Any

import keras

from uplift_nb._core.measurements import Stage
from uplift_nb._core.source import Source, innermost, is_user_file, source_of, user_stack
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.hub import Hub, Watch
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.tracker import UPDATE
from uplift_nb._tf import subject
from uplift_nb._tf.patching import After, Function, Patches, hide_frame, observer
from uplift_nb._tf.user_functions import user_source

Args = tuple[Any, ...]

# A callback that is quicker than this does nothing worth a record.
SHORTEST_CHARGE_S = 5e-5


class _Fit(FitTracker):
    """The tracker, with what only the hooks need."""

    def __init__(self, hub: Hub, model: Any, log: RunLog) -> None:
        super().__init__(hub, lambda: _examples_this_epoch(model))
        self.planned_log = log
        self.subject: subject.Subject | None = None
        self.callback_list: Any = None
        self.callbacks: Any = None
        self.asynchronous = False
        self.first_callback_at = 0.0


class _TimedCallbacks(list[Any]):
    """Stands in for Keras's list. The time between two of its items is what a callback took."""

    def __init__(self, callbacks: list[Any], fit: _Fit) -> None:
        super().__init__(callbacks)
        self._fit = fit
        self._thread = get_ident()

    def __iter__(self) -> Iterator[Any]:
        if get_ident() != self._thread or self._fit.validating_since:
            return super().__iter__()  # off the training thread, a callback holds nothing up
        return self._timed()

    def _timed(self) -> Iterator[Any]:
        fit = self._fit
        # Keras has turned the step's results into numbers by now, so the device is done.
        fit.first_callback_at = start = perf_counter()
        for callback in super().__iter__():
            yield callback
            end = perf_counter()
            if end - start > SHORTEST_CHARGE_S:
                fit.hub.faults.guard(
                    "callback timing", _charge, fit.planned_log, callback, start, end
                )
            start = end


def _charge(log: RunLog, callback: Any, start: float, end: float) -> None:
    owner = log.owner("callback", _callback_source(callback, log.source))
    log.charges.fromlist([start, owner, end - start])


def _callback_source(callback: Any, fit_call: Source) -> Source:
    """The callback's class, at its first hook of the user's, or else at the `fit` call."""
    name = type(callback).__qualname__
    for key, value in (*vars(callback).items(), *vars(type(callback)).items()):
        code = getattr(value, "__code__", None) if key.startswith("on_") else None
        if code and is_user_file(code.co_filename):
            return source_of(code, function=name)
    return replace(fit_call, function=name)


def _examples_this_epoch(model: Any) -> float | None:
    """Keras's own `train_step` weights the running loss by the size of each batch."""
    tracker = getattr(model, "_loss_tracker", None)
    if tracker is None or type(model).train_step is not keras.Model.train_step:
        return None
    return float(tracker.count.numpy())


def _loader(data: Any) -> Stage | None:
    """The one stage to show for input that is not a tf.data dataset."""
    if isinstance(data, keras.utils.PyDataset):
        workers = getattr(data, "_workers", 1)
        source = user_source(data) or Source(type(data).__qualname__)
        return Stage(
            None,
            source.name or "",
            "pydataset",
            source,
            python=True,
            parallel=workers > 1 or bool(workers and getattr(data, "_use_multiprocessing", False)),
            parallelism=max(workers, 1),
        )
    if any(
        "Dataset" in kind.__name__ and "tensorflow" in kind.__module__
        for kind in type(data).__mro__
    ):
        return None
    if hasattr(data, "__next__") or any(
        part in type(data).__module__ for part in ("torch.utils", "grain")
    ):
        source = user_source(data) or Source(type(data).__qualname__)
        return Stage(None, source.name or "", "loader", source, python=True, parallelism=1)
    return Stage(None, "arrays in memory", "arrays", parallelism=1)


def _plan(model: Any, arguments: dict[str, Any]) -> RunLog:
    log = RunLog("fit", innermost(user_stack()))
    log.step_source = user_source(model.train_step) or replace(
        log.source, function=f"{type(model).__name__}.train_step"
    )
    log.batches_per_call = int(getattr(model, "steps_per_execution", 1) or 1)
    log.loader = _loader(arguments.get("x"))
    if log.loader and log.loader.kind == "arrays":
        log.batch_size = float(arguments.get("batch_size") or 32)
    if keras.backend.backend() != "tensorflow":
        log.splittable = False
        log.unavailable["input_wait"] = (
            f"steps are not split on Keras's {keras.backend.backend()} backend"
        )
    return log


def install(hub: Hub, patches: Patches) -> None:
    if not hasattr(keras, "ops"):
        return  # Keras 2: its `fit` is seen as a custom loop
    patches.wrap(keras.Model, "fit", lambda original: _watched_fit(hub, original))
    _hook_callback_list(hub, patches)

    def predicted(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        """Inside a custom loop, a prediction is host time, and its fetches are not the loop's."""
        log = watch.loop.log
        if log and not watch.loop.working:
            owner = log.owner("predict", innermost(user_stack()))
            log.charges.fromlist([start, owner, end - start])

    patches.wrap(keras.Model, "predict", observer(hub, predicted))

    def updated(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.eager_work(UPDATE, start, end)
        subject.note_eager_work(hub, watch)

    for optimizer in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
        patches.wrap(optimizer, "apply", observer(hub, updated))


def _watched_fit(hub: Hub, original: Function) -> Function:
    signature = inspect.signature(original)

    def begin(watch: Watch, args: Args, kwargs: dict[str, Any]) -> _Fit | None:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None  # Keras will say what is wrong
        fit = _Fit(hub, args[0], _plan(args[0], arguments))
        fit.subject = subject.of_fit(fit.planned_log, args[0], arguments)
        watch.loop.close()
        watch.tracker = fit
        return fit

    def finish(fit: _Fit, error: BaseException | None) -> None:
        if fit.callback_list is not None:
            fit.callbacks[:] = list.__iter__(fit.callback_list.callbacks)
            fit.callback_list.callbacks = fit.callbacks
        fit.finish(error)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        watch, fit, failure = hub.watch(), None, None
        if hub.recorders and not watch.busy and watch.tracker is watch.loop:
            fit = hub.faults.guard("step timing", begin, watch, args, kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            failure = error
            hide_frame(error)
            raise
        finally:
            if fit:
                watch.tracker = watch.loop
                try:
                    finish(fit, failure)
                except Exception as fault:
                    hub.faults.turn_off("step timing", fault)
            del failure  # it refers to this frame

    return wrapper


def _hook_callback_list(hub: Hub, patches: Patches) -> None:
    def is_ours(watch: Watch, args: Args) -> bool:
        return getattr(watch.tracker, "callback_list", None) is args[0]

    def train_begins(watch: Watch, args: Args) -> bool:
        fit, callback_list = watch.tracker, args[0]
        if not isinstance(fit, _Fit) or fit.log:
            return False
        fit.callback_list, fit.callbacks = callback_list, callback_list.callbacks
        fit.asynchronous = getattr(callback_list, "_async_train", False)
        callback_list.callbacks = _TimedCallbacks(fit.callbacks, fit)
        fit.begin(fit.planned_log, (callback_list.params or {}).get("steps"))
        hub.subject = fit.subject
        return True

    def step_began(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.step_began(args[1] if len(args) > 1 else 0, start, end)

    def step_ends(watch: Any, args: Args) -> bool:
        fit = watch.tracker
        if getattr(fit, "callback_list", None) is not args[0]:
            return False
        fit.first_callback_at = 0.0
        if fit.asynchronous:
            fit.step_launched()
        return True

    def step_ended(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        # Handing the results to Keras's callback thread is part of the step's fixed cost.
        watch.tracker.step_ended(watch.tracker.first_callback_at or end, end)

    def steps_end(watch: Any, args: Args) -> bool:
        if not is_ours(watch, args):
            return False
        watch.tracker.steps_ended()
        return True

    def epoch_ended(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.epoch_ended(end)

    def validation_began(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.validating_since = start

    def validated_batch(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.planned_log.validation_steps += 1

    def validation_ended(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.validation_ended(end)

    hooks: list[tuple[str, Any, After | None]] = [
        ("on_train_begin", train_begins, None),
        ("on_epoch_begin", is_ours, None),
        ("on_train_batch_begin", is_ours, step_began),
        ("on_train_batch_end", step_ends, step_ended),
        ("on_test_begin", steps_end, validation_began),
        ("on_test_batch_end", is_ours, validated_batch),
        ("on_test_end", is_ours, validation_ended),
        ("on_epoch_end", steps_end, epoch_ended),
    ]
    for name, before, after in hooks:
        patches.wrap(keras.callbacks.CallbackList, name, observer(hub, after, before=before))
