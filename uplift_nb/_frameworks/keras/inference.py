"""Reports `evaluate` and `predict`, each as what it is in its place.

Inside `fit`, `evaluate` is validation. Where nothing has trained, a long call is a run of its own.
Any other call is time that training stands still for.
"""

import inspect
from functools import partial
from time import perf_counter
from typing import Any, Literal

from uplift_nb._core.observations import ModelCalls
from uplift_nb._core.source import innermost, user_stack
from uplift_nb._frameworks.keras.fit import KerasFit, plan
from uplift_nb._frameworks.keras_versions import method_cell
from uplift_nb._frameworks.recorded_job import DEFAULT_BATCH, first_array
from uplift_nb._recorder.events import HostTime, ModelCalled, StepBegan, StepEnded
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# A call by itself becomes a run once its steps have gone on for this long.
LONG_CALL_S = 1.0

Method = Literal["evaluate", "predict"]


def install(session: Session, patches: Patches, keras: Any, kind: type[KerasFit]) -> None:
    _hook_steps(session, patches, keras)
    for method in ("evaluate", "predict"):
        _hook_call(session, patches, keras, kind, method)


def _hook_call(
    session: Session, patches: Patches, keras: Any, kind: type[KerasFit], method: Method
) -> None:
    cell = method_cell(keras, method)
    signature = inspect.signature(cell.cell_contents)

    def calling(events: Events, args: Args, kwargs: dict[str, Any]) -> KerasFit | Args | None:
        if not session.recorders:
            return None
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None  # Keras will say what is wrong
        fit: KerasFit | None = events.fit
        if events.is_muted or (session.has_trained and not fit):
            return (_is_single_batch(arguments),) if session.has_trained else None
        if fit and not (method == "evaluate" and fit.trains and fit.run):
            return None
        if fit:
            fit = fit.begin_validation(perf_counter())
        else:
            fit = kind(session, events, args[0], plan(method, args[0], arguments, session))
            fit.log.start = perf_counter()
        events.fit = fit
        return fit

    def ended(events: Events, fit: KerasFit | Args, outcome: Any, start: float, end: float) -> None:
        if isinstance(fit, tuple):
            line = innermost(user_stack())
            events.emit(ModelCalled(ModelCalls(line, method, fit[0], 1, end - start)))
            return
        events.fit, fit.log.end = fit.training, end
        if fit.training:
            fit.finish()
            events.end_validation(end)
        else:  # after a quick call too, or its fetches would count for a loop that follows
            try:
                fit.finish()
            finally:
                session.end_run(events, outcome if isinstance(outcome, BaseException) else None)

    def if_unwatched(events: Events, args: Args, kwargs: Any) -> Args | None:
        return None if events.fit else args

    def predicted(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        events.emit(HostTime(start, end - start, "predict", innermost(user_stack())))

    if method == "predict":  # its fetches are no loop's, so they are muted
        patches.wrap(cell, "cell_contents", observer(session, predicted, before=if_unwatched))
    calls = observer(session, ended, before=calling, failed=ended, is_inner=True)
    patches.wrap(cell, "cell_contents", calls)


def _is_single_batch(arguments: dict[str, Any]) -> bool:
    rows = tuple(getattr(first_array(arguments.get("x")), "shape", ()))[:1]
    return bool(rows and (rows[0] or 0) <= (arguments.get("batch_size") or DEFAULT_BATCH))


def _hook_steps(session: Session, patches: Patches, keras: Any) -> None:
    def step_begins(events: Events, args: Args, kwargs: Any) -> KerasFit | None:
        fit: KerasFit | None = events.fit
        if fit is None or fit.trains:
            return None
        fit.batch = args[1] if len(args) > 1 else 0
        if fit.callback_list is None:
            # The first step may compile for a while, which does not make the call a long one.
            if not fit.first_callback_at or perf_counter() - fit.first_callback_at < LONG_CALL_S:
                return None
            fit.begin(args[0])
        return fit

    def step_began(events: Events, fit: KerasFit, result: Any, start: float, end: float) -> None:
        events.emit(StepBegan(start, end, fit.batch))

    def step_returned(events: Events, args: Args, kwargs: Any) -> KerasFit | None:
        fit: KerasFit | None = events.fit
        if fit is None or fit.trains:
            return None
        if fit.callback_list is None:
            fit.first_callback_at = fit.first_callback_at or perf_counter()
            return None
        fit.take_results(args[2] if len(args) > 2 else None)
        return fit

    def step_ended(events: Events, fit: KerasFit, result: Any, start: float, end: float) -> None:
        if events.is_learning and events.run:
            fit.inspect()
            events.run.poll_input()  # a short pass may be over before the next poll
        events.emit(StepEnded(fit.launched_at, fit.find_result_time(start, end), end))

    def steps_end(events: Events, args: Args, kwargs: Any) -> None:
        if events.fit and events.fit.training and events.run:
            events.fit.end_steps()

    wrap, observe = partial(patches.wrap, keras.callbacks.CallbackList), partial(observer, session)
    for mode in ("test", "predict"):
        wrap(f"on_{mode}_batch_begin", observe(step_began, before=step_begins))
        wrap(f"on_{mode}_batch_end", observe(step_ended, before=step_returned))
    wrap("on_test_end", observe(None, before=steps_end))
