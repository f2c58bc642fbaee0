"""Reports the course of `fit`, and of `evaluate` and `predict`.

It adds no callback, which would change how Keras runs others.
"""

import inspect
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from uplift_nb._core.source import hide_frame
from uplift_nb._frameworks import recorded_job
from uplift_nb._frameworks.keras import inference, origins
from uplift_nb._frameworks.keras.fit import KerasFit, plan, validation_arguments
from uplift_nb._frameworks.keras_versions import method_cell
from uplift_nb._recorder.events import (
    UPDATE,
    EagerWork,
    EpochEnded,
    StepBegan,
    StepEnded,
)
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events


def install(session: Session, patches: Patches, keras: Any) -> None:
    if not hasattr(keras, "ops"):
        return  # Keras 2 under its old name: its `fit` is seen as a custom loop
    kind: type[KerasFit] = KerasFit
    if keras.backend.backend() == "jax":
        from uplift_nb._frameworks.keras import jax_fit, jax_hooks

        kind = jax_fit.JaxFit
        jax_hooks.install(session, patches)
    elif keras.backend.backend() == "torch":
        from uplift_nb._frameworks.keras import torch_fit

        kind = torch_fit.TorchFit
        torch_fit.hook_optimizers(session, patches, keras)
    _hook_fit(session, patches, keras, kind)
    origins.install(session, patches, keras)
    if keras.backend.backend() != "torch":
        updating = _updating(session, keras, lambda optimizer: optimizer._trainable_variables)
        for optimizer in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
            patches.wrap(optimizer, "apply", updating)


def install_legacy(session: Session, patches: Patches, keras: Any) -> None:
    """For `tf_keras`."""
    _hook_fit(session, patches, keras, KerasFit)
    origins.install(session, patches, keras)
    updating = _updating(session, keras, lambda optimizer: optimizer.variables())
    scaling = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    for optimizer in (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer, *scaling):
        patches.wrap(optimizer, "apply_gradients", updating)


def _updating(
    session: Session, keras: Any, variables_of: Callable[[Any], Any]
) -> Callable[[Function], Function]:
    is_on_tensorflow = keras.backend.backend() == "tensorflow"

    def updating(events: Events, args: Args, kwargs: Any) -> Args:
        from uplift_nb._frameworks.tensorflow import eager_ops

        session.faults.guard("eager timing", eager_ops.sample_update, session, events)
        return args

    def updated(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        events.emit_work(EagerWork(start, end, UPDATE))
        if not (events.is_learning and events.run) or events.fit:
            return
        recorded_job.note_eager_work(session, events)
        if is_on_tensorflow:
            from uplift_nb._frameworks.tensorflow import placement

            events.run.locate(lambda: placement.locate(variables_of(args[0])))

    return observer(session, updated, before=updating if is_on_tensorflow else None)


def _lighten_step_end(fit: KerasFit, hook: Any) -> Function:
    """For a step that no callback follows on the training thread."""
    original, events, followed = hook.__wrapped__, fit.events, fit.callback_list
    has_fence = bool(events.run and events.run.fence)

    def wrapper(callbacks: Any, batch: int, logs: Any = None) -> Any:
        try:
            if callbacks is not followed:
                return hook(callbacks, batch, logs)
            if has_fence:
                fit.session.faults.guard("step timing", fit.take_results, logs)
            result = original(callbacks, batch, logs)
        except BaseException as error:
            hide_frame(error)
            raise
        end = perf_counter()
        try:
            events.emit(StepEnded(fit.launched_at, end, end))
        except Exception as fault:
            fit.session.faults.turn_off("step timing", fault)
        return result

    return wrapper


def _hook_fit(session: Session, patches: Patches, keras: Any, kind: type[KerasFit]) -> None:
    inference.install(session, patches, keras, kind)
    cell = method_cell(keras, "fit")
    signature = inspect.signature(cell.cell_contents)
    # The fits in progress by the id of their callback list, and those of them whose hooks need no
    # argument of a step's callbacks.
    fits: dict[int, KerasFit] = {}
    plain_fits: dict[int, KerasFit] = {}

    def calling(events: Events, args: Args, kwargs: dict[str, Any]) -> KerasFit | None:
        if not session.recorders or events.is_muted or events.fit:
            return None
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None  # Keras will say what is wrong
        start = perf_counter()
        log = plan("fit", args[0], arguments, session)
        log.start = start
        fit = kind(session, events, args[0], log, recorded_job.of_fit(log, args[0], arguments))
        fit.validation_arguments = validation_arguments(arguments)
        session.end_run(events, None)
        events.fit = fit
        return fit

    def ended(events: Events, fit: KerasFit, outcome: Any, start: float, end: float) -> None:
        events.fit, fit.log.end = None, end
        for known in (fits, plain_fits):
            known.pop(id(fit.callback_list), None)
        error = outcome if isinstance(outcome, BaseException) else None
        try:
            fit.finish()
        finally:
            session.end_run(events, error)
            fit.log.end = perf_counter()  # the user has also waited for that
        fit.note_late_failure()
        if session.recorders:
            events.between.begin()

    def train_begins(events: Events, args: Args, kwargs: Any) -> KerasFit | None:
        fit: KerasFit | None = events.fit
        if fit is None or not fit.trains or fit.callback_list is not None:
            return None
        fits[id(args[0])] = fit
        fit.begin(args[0])
        if not fit.needs_arguments:
            plain_fits[id(args[0])] = fit
        return fit

    def epoch_began(events: Events, fit: KerasFit, result: Any, start: float, end: float) -> None:
        fit.time_callbacks(during_steps=True)

    def step_begins(events: Events, args: Args, kwargs: Any) -> KerasFit | None:
        if fit := fits.get(id(args[0])):
            fit.batch = args[1] if len(args) > 1 else 0
        return fit

    def step_began(events: Events, fit: KerasFit, result: Any, start: float, end: float) -> None:
        events.emit(StepBegan(start, end, fit.batch))
        if fit.begins_steps_with_fetch:
            events.rest.ask((keras.callbacks.CallbackList, "on_train_batch_begin"))

    def step_returned(events: Events, args: Args, kwargs: Any) -> KerasFit | None:
        if fit := fits.get(id(args[0])):
            fit.take_results(args[2] if len(args) > 2 else None)
        return fit

    def step_ended(events: Events, fit: KerasFit, result: Any, start: float, end: float) -> None:
        events.emit(StepEnded(fit.launched_at, fit.find_result_time(start, end), end))
        if events.is_learning:
            fit.inspect()
        elif fit.are_callbacks_idle and not fit.has_own_loader:
            batch_end = keras.callbacks.CallbackList, "on_train_batch_end"
            events.rest.ask(batch_end, lighten=partial(_lighten_step_end, fit))

    def steps_end(events: Events, args: Args, kwargs: Any) -> KerasFit | None:
        if fit := fits.get(id(args[0])):
            fit.end_steps()
        return fit

    def epoch_ended(events: Events, fit: KerasFit, result: Any, start: float, end: float) -> None:
        events.emit(EpochEnded(end))

    observe = partial(observer, session)
    ours = partial(observe, before=lambda *_: None, known=fits)
    patches.wrap(cell, "cell_contents", observe(ended, before=calling, failed=ended, is_inner=True))
    for name, wrapper in {
        "on_train_begin": observe(None, before=train_begins),
        "on_epoch_begin": ours(epoch_began),
        "on_train_batch_begin": observe(step_began, before=step_begins, known=plain_fits),
        "on_train_batch_end": observe(step_ended, before=step_returned, known=plain_fits),
        "on_epoch_end": observe(epoch_ended, before=steps_end),
    }.items():
        patches.wrap(keras.callbacks.CallbackList, name, wrapper)
