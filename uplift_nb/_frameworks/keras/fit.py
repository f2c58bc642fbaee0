"""What is kept about one call of `fit`: its model, its input and what each callback took."""

from collections.abc import Iterator
from dataclasses import replace
from threading import get_ident
from time import perf_counter
from typing import Any

from uplift_nb._core.measurements import Stage
from uplift_nb._core.risks import StageRisks
from uplift_nb._core.source import Source, innermost, is_user_file, source_of, user_stack
from uplift_nb._experiments.purity.analysis import risk_of_threads
from uplift_nb._frameworks import keras_versions, subject
from uplift_nb._frameworks.user_functions import user_source
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.probes import Site

# A callback that is quicker than this does nothing worth a record.
SHORTEST_CHARGE_S = 5e-5


class KerasFit(FitTracker):
    """The tracker, with what only the hooks need."""

    def __init__(self, hub: Hub, model: Any, log: RunLog) -> None:
        super().__init__(hub, lambda: keras_versions.examples_this_epoch(model))
        self.model = model
        self.planned_log = log
        self.subject: subject.Subject | None = None
        self.callback_list: Any = None
        self.callbacks: Any = None
        self.asynchronous = False
        self.first_callback_at = 0.0

    def site(self) -> Site | None:
        if keras_versions.backend_of(self.model) != "tensorflow":
            return None
        from uplift_nb._frameworks.tensorflow import placement

        return placement.site_of(self.model.weights, is_float32=is_float32(self.model))

    def step_returned(self, results: Any) -> None:
        self.first_callback_at = 0.0
        if self.asynchronous:
            self.step_launched()


def is_float32(model: Any) -> bool:
    own = "_trainable_weights" if keras_versions.is_legacy(model) else "_trainable_variables"
    layers = [layer for layer in model._flatten_layers() if getattr(layer, own)]
    return bool(layers) and all(layer.compute_dtype == "float32" for layer in layers)


class TimedCallbacks(list[Any]):
    """Stands in for Keras's list. The time between two of its items is what a callback took."""

    def __init__(self, callbacks: list[Any], fit: KerasFit) -> None:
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


def _risks_of(loader: Any) -> StageRisks:
    return StageRisks(threads=risk_of_threads(loader.__getitem__))


def _loader(arguments: dict[str, Any], fit_call: Source | None, faults: Faults) -> Stage | None:
    """The one stage to show for input that is not a tf.data dataset.

    `fit_call` is for Keras 2, where it is `fit` that is told how many workers to use.
    """
    data = arguments.get("x")
    data = getattr(data, "_made_from", data)  # by an experiment, for Keras 2
    workers = subject.workers_of(data, arguments)

    def in_python(kind: str, users: Any) -> Stage:
        source = user_source(users) or Source(type(users).__qualname__)
        return Stage(
            None,
            source.name or "",
            kind,
            source,
            written_at=fit_call or Source(),
            fit_starts_workers=fit_call is not None,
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
        "Dataset" in kind.__name__ and kind.__module__.startswith(("tensorflow", "tf_keras"))
        for kind in type(data).__mro__
    ):
        return None
    if hasattr(data, "__next__") or any(
        part in type(data).__module__ for part in ("torch.utils", "grain")
    ):
        return in_python("loader", data)
    return Stage(None, "arrays in memory", "arrays", parallelism=1)


def plan(model: Any, arguments: dict[str, Any], faults: Faults) -> RunLog:
    log = RunLog("fit", innermost(user_stack()))
    log.step_source = user_source(model.train_step) or replace(
        log.source, function=f"{type(model).__name__}.train_step"
    )
    log.batches_per_call = keras_versions.batches_per_call(model)
    log.loader = _loader(arguments, log.source if keras_versions.is_legacy(model) else None, faults)
    if log.loader and log.loader.kind == "arrays":
        log.batch_size = float(arguments.get("batch_size") or 32)
    backend = keras_versions.backend_of(model)
    log.framework = {"tensorflow": "TensorFlow", "jax": "JAX"}.get(backend, "Keras")
    if backend not in ("tensorflow", "jax"):
        log.splittable = False
        log.unavailable["input_wait"] = f"steps are not split on Keras's {backend} backend"
    return log
