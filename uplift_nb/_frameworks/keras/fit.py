"""What is kept about one call of `fit`, `evaluate` or `predict`: its model, input and callbacks."""

from collections.abc import Iterator
from dataclasses import replace
from inspect import getattr_static
from threading import get_ident
from time import perf_counter
from typing import Any

from uplift_nb._core.measurements import RunKind, Stage
from uplift_nb._core.risks import StageRisks
from uplift_nb._core.source import Source, innermost, is_user_file, module_of, source_of, user_stack
from uplift_nb._experiments.purity.analysis import risk_of_threads
from uplift_nb._frameworks import keras_layers, keras_versions, recorded_job
from uplift_nb._frameworks.keras.origins import origin_of
from uplift_nb._frameworks.user_functions import user_source
from uplift_nb._recorder.active import ActiveRun, ask
from uplift_nb._recorder.events import HostTime, StepsEnded
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.probes import AsyncDevice, ModelLocation
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# A callback that is quicker than this does nothing worth a record.
SHORTEST_CALLBACK_S = 5e-5
_CALLBACK_OPTIONS = ("save_freq", "save_weights_only", "update_freq", "histogram_freq")


class KerasFit:
    has_own_loader = False
    tracker_type = FitTracker

    def __init__(
        self,
        session: Session,
        events: Events,
        model: Any,
        log: RunLog,
        trained: recorded_job.RecordedJob | None = None,
    ) -> None:
        self.session = session
        self.events = events
        self.model = model
        self.log = log
        self.trains = log.kind == "fit"
        self.run: ActiveRun | None = None
        self.callback_list: Any = None
        self.batch = 0  # the number of the step's first, where a call trains on several
        self.first_callback_at = self.launched_at = 0.0
        self.validation: KerasFit | None = None
        self.training: KerasFit | None = None  # the `fit` that this call validates
        self.validation_arguments: dict[str, Any] = {}
        self._job = trained
        self._own_callbacks: Any = None
        self._is_asynchronous = False
        self.are_callbacks_idle = False

    def begin(self, callback_list: Any) -> None:
        tracker = self._prepare(callback_list)
        if self.trains:
            self._own_callbacks = callback_list.callbacks
            self.log.facts.options = tuple(_read_options(self._own_callbacks))
            callback_list.callbacks = _TimedCallbacks(self._own_callbacks, self)
        if self._job and (earlier := self.session.last_job):
            self._job.has_earlier_data = earlier.data is self._job.data
        self.events.begin_fit(self.log, tracker, self._device())
        self.run = self.events.run
        self.session.last_job = self._job or self.session.last_job

    def begin_validation(self, start: float) -> "KerasFit":
        self.end_steps()
        if self.validation is None:
            log = plan("evaluate", self.model, self.validation_arguments, self.session)
            self.validation = type(self)(self.session, self.events, self.model, log)
            self.validation.training, self.validation_arguments = self, {}
        inner = self.validation
        tracker = inner._prepare(self.callback_list)
        self.events.begin_validation(inner.log, tracker, inner._device(), start)
        return inner

    def _prepare(self, callback_list: Any) -> FitTracker:
        self.callback_list, facts = callback_list, self.log.facts
        # Keras 2 leaves a step's results on the device until a callback wants them.
        flag = {"fit": "_async_train", "evaluate": "_async_test"}.get(self.log.kind)
        is_legacy = keras_versions.is_legacy(callback_list)
        self._is_asynchronous = getattr(callback_list, flag, is_legacy) if flag else True
        return self.tracker_type(
            None if self.training else (callback_list.params or {}).get("steps"),
            facts.batches_per_call,
            facts.batch_size,
            has_own_loader=self.has_own_loader,
        )

    @property
    def needs_arguments(self) -> bool:
        """Whether a step's number or results are needed, which costs two more calls a step."""
        return self.log.facts.batches_per_call > 1 or bool(
            self.events.run and self.events.run.fence
        )

    def time_callbacks(self, *, during_steps: bool) -> None:
        """They go untimed while none of them does anything on the training thread."""
        callbacks = self.callback_list.callbacks
        if not isinstance(callbacks, _Callbacks):
            return  # the user has put another list there
        names = ["on_batch_begin", "on_train_batch_begin"]
        if not getattr(self.callback_list, "_async_train", False):
            names += ["on_batch_end", "on_train_batch_end"]
        are_idle = during_steps and all(
            getattr(getattr_static(callback, name, None), "_is_default", False)
            for callback in list.__iter__(callbacks)
            for name in names
        )
        callbacks.__class__ = _Callbacks if are_idle else _TimedCallbacks
        self.are_callbacks_idle = are_idle

    @property
    def begins_steps_with_fetch(self) -> bool:
        """Whether the fetch from Python marks the start of a step as well as its callbacks do."""
        tracker = self.events.tracker
        return (
            self.are_callbacks_idle
            and self.log.facts.batches_per_call == 1
            and isinstance(tracker, FitTracker)
            and bool(tracker.feeds)
            and not (tracker.fetches_in_graph or self.has_own_loader or self.events.is_learning)
        )

    def take_results(self, results: Any) -> None:
        """Where nothing on this thread waits for the step's results, the fence has to."""
        if self._is_asynchronous and (run := self.events.run) and run.fence:
            self.launched_at = perf_counter()
            run.fence.launched(self.launched_at)

    def find_result_time(self, start: float, end: float) -> float:
        """Takes the span of the callbacks after a step.

        Handing the results to Keras's callback thread is part of the step's fixed cost.
        """
        return self.first_callback_at if self.first_callback_at >= start else end

    def end_steps(self) -> None:
        """The epoch's iterator and metrics are still there, but not for long."""
        if self.trains:
            self.time_callbacks(during_steps=False)
        self.events.learn()
        tracker, ended = self.events.tracker, StepsEnded()
        if self._poll_graph_fetches():
            if self.log.facts.batches_per_call > 1:
                ended.batches = tracker.feeds[0].taken()
            if self.trains:
                ended.examples = keras_versions.examples_this_epoch(self.model)
        self.events.emit(ended)

    def finish(self) -> None:
        if self._own_callbacks is not None:
            self._own_callbacks[:] = list.__iter__(self.callback_list.callbacks)
            self.callback_list.callbacks = self._own_callbacks
        self.validation = None  # which refers back to this call
        if self.callback_list is not None:
            self.events.catch_up()
            self._poll_graph_fetches()

    def note_late_failure(self) -> None:
        """Called when the run has ended, for an error that Keras did not raise."""

    def inspect(self) -> None:
        """Call after the first step, when the model is built."""
        if self.run and not self.run.is_located:
            self.run.locate(self.locate_model)
            read = keras_layers.read_layers(self.model, self.trains)
            parts = self.session.faults.guard("reading the step", lambda: list(read))
            self.log.facts.step_parts.append(lambda steps: parts or ())

    def locate_model(self) -> ModelLocation | None:
        if keras_versions.backend_of(self.model) != "tensorflow":
            return None
        from uplift_nb._frameworks.tensorflow import placement

        return placement.locate(self.model.weights, is_float32=is_float32(self.model))

    def _device(self) -> AsyncDevice | None:
        return self.session.find_async_device()

    def _poll_graph_fetches(self) -> bool:
        """Reads the latest timings of steps that fetch inside their graph, if these do."""
        tracker, run = self.events.tracker, self.events.run
        if not (isinstance(tracker, FitTracker) and tracker.fetches_in_graph and run):
            return False
        run.poll_input()
        return True


def is_float32(model: Any) -> bool:
    own = "_trainable_weights" if keras_versions.is_legacy(model) else "_trainable_variables"
    layers = [layer for layer in model._flatten_layers() if getattr(layer, own)]
    return bool(layers) and all(layer.compute_dtype == "float32" for layer in layers)


class _Callbacks(list[Any]):
    """Stands in for Keras's list."""

    def __init__(self, callbacks: list[Any], fit: KerasFit) -> None:
        super().__init__(callbacks)
        self._fit = fit
        self._thread = get_ident()


class _TimedCallbacks(_Callbacks):
    """The time between two of its items is what a callback took."""

    def __iter__(self) -> Iterator[Any]:
        fit = self._fit.events.fit
        if get_ident() != self._thread or not fit or self._fit not in (fit, fit.training):
            return list.__iter__(self)  # off the training thread, a callback holds nothing up
        return self._timed(fit)

    def _timed(self, fit: KerasFit) -> Iterator[Any]:
        # Keras has turned the step's results into numbers by now, so the device is done.
        fit.first_callback_at = start = perf_counter()
        for callback in list.__iter__(self):
            yield callback
            end = perf_counter()
            if end - start > SHORTEST_CALLBACK_S:
                fit.session.faults.guard("callback timing", _emit_time, fit, callback, start, end)
            start = end


def _read_options(callbacks: list[Any]) -> Iterator[str]:
    """Of Keras's own callbacks."""
    for callback in callbacks:
        for name in _CALLBACK_OPTIONS if keras_layers.is_keras(type(callback)) else ():
            if isinstance(value := vars(callback).get(name), int | str):
                yield f"{name}={value!r}"


def _emit_time(fit: KerasFit, callback: Any, start: float, end: float) -> None:
    if "step timing" not in fit.session.faults.off:
        source = _callback_source(callback, fit.callback_list.callbacks, fit.log.source)
        fit.events.emit(HostTime(start, end - start, "callback", source))


def _callback_source(callback: Any, callbacks: list[Any], fit_call: Source) -> Source:
    """The callback's class, at its first hook of the user's, or else at the `fit` call."""
    name = type(callback).__qualname__
    # Several of one class are told apart by their order in the list.
    alike = [id(each) for each in list.__iter__(callbacks) if type(each) is type(callback)]
    name += f" #{alike.index(id(callback)) + 1}" if len(alike) > 1 else ""
    for key, value in (*vars(callback).items(), *vars(type(callback)).items()):
        code = getattr(value, "__code__", None) if key.startswith(("on_", "schedule")) else None
        if code and is_user_file(code.co_filename):
            return source_of(code, function=name)
    return replace(fit_call, function=name)


def _risks_of(loader: Any) -> StageRisks:
    return StageRisks(threads=risk_of_threads(loader.__getitem__))


def _loader(arguments: dict[str, Any], fit_call: Source | None, faults: Faults) -> Stage | None:
    """The one stage to show for input that is not a tf.data dataset.

    `fit_call` is for Keras 2, where it is `fit` that is told how many workers to use.
    """
    data = arguments.get("x")
    data = getattr(data, "_made_from", data)  # by an experiment, for Keras 2
    workers = recorded_job.workers_of(data, arguments)

    def in_python(kind: str, users: Any) -> Stage:
        source = user_source(users) or Source(type(users).__qualname__)
        return Stage(
            None,
            source.name or "",
            kind,
            source,
            written_at=origin_of(users) if origin_of(users).file else fit_call or Source(),
            fit_starts_workers=fit_call is not None,
            in_processes=bool(workers.are_processes),
            python=True,
            parallel=workers.count > 1 or bool(workers.count and workers.are_processes),
            parallelism=max(workers.count, 1),
        )

    if keras_versions.is_loader(data):
        # An experiment reads it through a window.
        loader: Any = getattr(data, "_stands_for", data)
        risks = faults.guard("pipeline analysis", _risks_of, loader)
        return replace(in_python("pydataset", loader), risks=risks or StageRisks())
    if any(
        "Dataset" in kind.__name__ and module_of(kind).startswith(("tensorflow", "tf_keras"))
        for kind in type(data).__mro__
    ):
        return None
    if module_of(type(data)).partition(".")[0] == "grain":
        return replace(in_python("loader", data), framework="Grain")
    if hasattr(data, "__next__"):
        return in_python("loader", data)
    return Stage(None, "arrays in memory", "arrays", parallelism=1)


def plan(kind: RunKind, model: Any, arguments: dict[str, Any], session: Session) -> RunLog:
    log = RunLog(kind, innermost(user_stack()))
    facts, backend = log.facts, keras_versions.backend_of(model)
    step = {"fit": "train_step", "evaluate": "test_step"}.get(kind, "predict_step")
    facts.compiled_at = origin_of(model)
    adapter = session.frameworks.get(backend)  # a backend has the name of its module
    facts.framework = adapter.name if adapter else "Keras"
    facts.step_source = user_source(getattr(model, step)) or replace(
        log.source, function=f"{type(model).__name__}.{step}"
    )
    facts.batches_per_call = keras_versions.batches_per_call(model)
    fit_call = log.source if keras_versions.is_legacy(model) else None
    described = ask(session.frameworks, lambda each: each.describe_input(arguments.get("x")))
    facts.loader = described or _loader(arguments, fit_call, session.faults)
    if facts.loader and facts.loader.kind == "arrays":
        facts.batch_size = float(arguments.get("batch_size") or recorded_job.DEFAULT_BATCH)
    if adapter is None:
        facts.is_splittable = False
        facts.unavailable["input_wait"] = f"steps are not split on Keras's {backend} backend"
    return log


def validation_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """From those of `fit`: the ones that describe the data of its `evaluate` calls."""
    data = arguments.get("validation_data")
    size = arguments.get("validation_batch_size") or arguments.get("batch_size")
    return arguments | {
        "x": data[0] if isinstance(data, tuple | list) else data,
        "batch_size": size,
    }
