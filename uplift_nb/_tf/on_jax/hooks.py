"""Reports fetches, compilation and `train_on_batch`."""

from threading import get_ident
from time import perf_counter
from typing import Any

import jax
import keras
from jax._src import compiler
from keras.src.backend.jax.trainer import JAXEpochIterator

from uplift_nb._recorder.hub import Hub, Watch
from uplift_nb._tf.keras_fit import is_float32
from uplift_nb._tf.on_jax import compiles, placement
from uplift_nb._tf.on_jax.fit import JaxFit, TimedBatches
from uplift_nb._tf.patching import Function, Patches, hide_frame, observer

Args = tuple[Any, ...]


def install(hub: Hub, patches: Patches) -> None:
    def time_batches(original: Function) -> Function:
        def wrapper(owner: Any) -> Any:
            batches, watch = original(owner), hub.watch()
            if not isinstance(watch.tracker, JaxFit) or watch.busy:
                return batches
            return (
                hub.faults.guard("step timing", TimedBatches, iter(batches), hub, owner) or batches
            )

        return wrapper

    patches.wrap(JAXEpochIterator, "_get_iterator", time_batches)
    hub.faults.guard("compile tracking", _hook_compiler, hub, patches)
    _hook_single_steps(hub, patches)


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
