"""Reports the course of `fit`. It adds no callback, which would change how Keras runs others."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from uplift_nb._core.source import innermost, user_stack
from uplift_nb._frameworks import subject
from uplift_nb._frameworks.keras.fit import KerasFit, TimedCallbacks, plan
from uplift_nb._frameworks.keras_versions import is_legacy, method_cell
from uplift_nb._recorder.hub import Hub, Watch
from uplift_nb._recorder.patching import After, Function, Patches, hide_frame, observer
from uplift_nb._recorder.tracker import UPDATE

Args = tuple[Any, ...]


def install(hub: Hub, patches: Patches, keras: Any) -> None:
    if not hasattr(keras, "ops"):
        return  # Keras 2 under its old name: its `fit` is seen as a custom loop
    kind = KerasFit
    if keras.backend.backend() == "jax":
        from uplift_nb._frameworks.keras import jax_fit, jax_hooks

        kind = jax_fit.JaxFit
        jax_hooks.install(hub, patches)
    _hook_model(hub, patches, keras, kind)
    updating = _updating(hub, keras, lambda optimizer: optimizer._trainable_variables)
    for optimizer in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
        patches.wrap(optimizer, "apply", updating)


def install_legacy(hub: Hub, patches: Patches, keras: Any) -> None:
    """For `tf_keras`."""
    _hook_model(hub, patches, keras, KerasFit)
    updating = _updating(hub, keras, lambda optimizer: optimizer.variables())
    scaling = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    for optimizer in (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer, *scaling):
        patches.wrap(optimizer, "apply_gradients", updating)


def _hook_model(hub: Hub, patches: Patches, keras: Any, kind: type[KerasFit]) -> None:
    patches.wrap(method_cell(keras, "fit"), "cell_contents", partial(_watched_fit, hub, kind))
    _hook_callback_list(hub, patches, keras)

    def predicted(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        """Inside a custom loop, a prediction is host time, and its fetches are not the loop's."""
        log = watch.loop.log
        if log and not watch.loop.working:
            owner = log.owner("predict", innermost(user_stack()))
            log.charges.fromlist([start, owner, end - start])

    patches.wrap(method_cell(keras, "predict"), "cell_contents", observer(hub, predicted))


def _updating(
    hub: Hub, keras: Any, variables_of: Callable[[Any], Any]
) -> Callable[[Function], Function]:
    def updated(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.eager_work(UPDATE, start, end)
        subject.note_eager_work(hub, watch)
        if watch.loop.is_unlocated and keras.backend.backend() == "tensorflow":
            from uplift_nb._frameworks.tensorflow import placement

            watch.loop.locate(lambda: placement.site_of(variables_of(args[0])))

    return observer(hub, updated)


def _watched_fit(hub: Hub, kind: type[KerasFit], original: Function) -> Function:
    signature = inspect.signature(original)

    def begin(watch: Watch, args: Args, kwargs: dict[str, Any]) -> KerasFit | None:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None  # Keras will say what is wrong
        fit = kind(hub, args[0], plan(args[0], arguments, hub.faults))
        fit.subject = subject.of_fit(fit.planned_log, args[0], arguments)
        watch.loop.close()
        watch.tracker = fit
        return fit

    def finish(fit: KerasFit, error: BaseException | None) -> None:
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
                    hub.faults.guard("ending the run", fit.abandon, fit.planned_log)
            del failure  # it refers to this frame

    return wrapper


def _hook_callback_list(hub: Hub, patches: Patches, keras: Any) -> None:
    def is_ours(watch: Watch, args: Args) -> bool:
        return getattr(watch.tracker, "callback_list", None) is args[0]

    def train_begins(watch: Watch, args: Args) -> bool:
        fit, callback_list = watch.tracker, args[0]
        if not isinstance(fit, KerasFit) or fit.log:
            return False
        fit.callback_list, fit.callbacks = callback_list, callback_list.callbacks
        # Keras 2 leaves a step's results on the device until a callback wants them.
        fit.asynchronous = getattr(callback_list, "_async_train", is_legacy(callback_list))
        callback_list.callbacks = TimedCallbacks(fit.callbacks, fit)
        fit.begin(fit.planned_log, (callback_list.params or {}).get("steps"))
        hub.subject = fit.subject
        return True

    def step_began(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.step_began(args[1] if len(args) > 1 else 0, start, end)

    def step_ends(watch: Any, args: Args) -> bool:
        fit = watch.tracker
        if getattr(fit, "callback_list", None) is not args[0]:
            return False
        fit.step_returned(args[2] if len(args) > 2 else None)
        return True

    def step_ended(watch: Any, args: Args, result: Any, start: float, end: float) -> None:
        # Handing the results to Keras's callback thread is part of the step's fixed cost.
        watch.tracker.step_ended(watch.tracker.first_callback_at or end, end)
        if watch.tracker.is_unlocated:
            watch.tracker.locate(watch.tracker.site)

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

    jax_hooks: list[tuple[str, Any, After | None]] = [
        ("on_train_begin", train_begins, None),
        ("on_epoch_begin", is_ours, None),
        ("on_train_batch_begin", is_ours, step_began),
        ("on_train_batch_end", step_ends, step_ended),
        ("on_test_begin", steps_end, validation_began),
        ("on_test_batch_end", is_ours, validated_batch),
        ("on_test_end", is_ours, validation_ended),
        ("on_epoch_end", steps_end, epoch_ended),
    ]
    for name, before, after in jax_hooks:
        patches.wrap(keras.callbacks.CallbackList, name, observer(hub, after, before=before))
