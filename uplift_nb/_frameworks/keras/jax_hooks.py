"""Reports fetches, compilation and `train_on_batch`."""

from collections.abc import Callable, Iterable
from functools import partial
from inspect import signature
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any

import jax
import keras
from jax._src import compiler
from keras.src.backend.jax.trainer import JAXEpochIterator
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from uplift_nb._frameworks.jax import compiles, placement
from uplift_nb._frameworks.keras.fit import is_float32
from uplift_nb._frameworks.keras.jax_fit import JaxFit
from uplift_nb._recorder.hub import Hub, Watch
from uplift_nb._recorder.patching import Function, Patches, hide_frame, observer

Args = tuple[Any, ...]


def install(hub: Hub, patches: Patches) -> None:
    _hook_batches(hub, patches)
    hub.faults.guard("compile tracking", _hook_compiler, hub, patches)
    _hook_single_steps(hub, patches)


class _Reported:
    """Stands in for an iterator of Keras's, and tells a `fit` of each batch and when it began."""

    def __init__(self, batches: Iterable[Any], hub: Hub, report: Callable[..., None]) -> None:
        self._batches = iter(batches)
        self._hub = hub
        self._report = report

    def __iter__(self) -> "_Reported":
        return self

    def __next__(self) -> Any:
        start, cpu_s = perf_counter(), thread_time()
        try:
            data = next(self._batches)
        except BaseException as error:
            hide_frame(error)
            raise
        self._hub.faults.guard("step timing", self._note, data, start, cpu_s)
        return data

    def _note(self, data: Any, start: float, cpu_s: float) -> None:
        if fit := _fit_of(self._hub):
            self._report(fit, data, start, cpu_s)


def _fit_of(hub: Hub) -> JaxFit | None:
    """None inside a callback, which may evaluate or predict."""
    watch = hub.watch()
    return watch.tracker if isinstance(watch.tracker, JaxFit) and not watch.busy else None


def _hook_batches(hub: Hub, patches: Patches) -> None:
    def reporting(
        report_for: Callable[[Any], Callable[..., None]],
    ) -> Callable[[Function], Function]:
        def reported(owner: Any, batches: Any) -> _Reported | None:
            return _Reported(batches, hub, report_for(owner)) if _fit_of(hub) else None

        def make_wrapper(original: Function) -> Function:
            def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
                batches = original(owner, *args, **kwargs)
                return hub.faults.guard("step timing", reported, owner, batches) or batches

            return wrapper

        return make_wrapper

    def handing_over(epochs: Any) -> Callable[..., None]:
        can_stack = "super_batch" in signature(epochs.data_adapter.get_jax_iterator).parameters
        return partial(JaxFit.handed_over, is_stacked=can_stack and epochs.steps_per_execution > 1)

    patches.wrap(JAXEpochIterator, "_get_iterator", reporting(handing_over))
    for adapter in DataAdapter.__subclasses__():
        patches.wrap(adapter, "get_jax_iterator", reporting(lambda _: JaxFit.loaded))


def _hook_compiler(hub: Hub, patches: Patches) -> None:
    def compiled(watch: Watch, args: Args, executable: Any) -> None:
        tracker = watch.tracker
        is_fit = isinstance(tracker, JaxFit)
        # In a `fit`, a hooked call that is in progress is a callback's.
        if not (tracker.log and tracker.cycle and tracker.working) or (is_fit and watch.busy):
            return
        compiles.note(tracker.log, tracker.cycle, args[1])
        if isinstance(tracker, JaxFit) and not (tracker.log.calls or tracker.is_eager):
            counted = args[1], executable, tracker.model.count_params()
            work = hub.faults.guard("work estimate", compiles.work_of, *counted)
            tracker.log.work.append(lambda examples: work)

    def note_compile(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                executable = original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            if watch := hub.watches.get(get_ident()):
                hub.faults.guard("compile tracking", compiled, watch, args, executable)
            return executable

        return wrapper

    patches.wrap(compiler, "compile_or_get_cached", note_compile)


def _hook_single_steps(hub: Hub, patches: Patches) -> None:
    """`train_on_batch` waits for its result, so it is a step like one that the user marks."""

    def begins(watch: Watch, args: Args) -> bool:
        shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree_util.tree_leaves(args[1:2])]
        examples = next((shape[0] for shape in shapes if shape), None)
        return watch.tracker is watch.loop and watch.loop.mark_began(perf_counter(), examples)

    def ended(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        watch.loop.mark_ended(end, failed=False)
        if watch.loop.is_unlocated:
            watch.loop.locate(lambda: placement.site_of(args[0], is_float32=is_float32(args[0])))

    def failed(watch: Watch, args: Args, error: BaseException, start: float, end: float) -> None:
        watch.loop.mark_ended(end, failed=True)

    patches.wrap(keras.Model, "train_on_batch", observer(hub, ended, before=begins, failed=failed))
