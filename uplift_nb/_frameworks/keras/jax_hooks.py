"""Reports fetches and `train_on_batch`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from time import thread_time
from typing import Any

import jax
import keras
from keras.src.backend.jax.trainer import JAXEpochIterator
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from uplift_nb._frameworks.keras.jax_fit import JaxFit, locate
from uplift_nb._frameworks.keras.origins import origin_of
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

Report = Callable[..., None]


def install(session: Session, patches: Patches) -> None:
    _hook_batches(session, patches)
    _hook_single_steps(session, patches)


def _watched_fit(events: Events) -> JaxFit | None:
    """None inside a callback, which may evaluate or predict."""
    return events.fit if isinstance(events.fit, JaxFit) and not events.is_muted else None


def _hook_batches(session: Session, patches: Patches) -> None:
    def observe(
        report_for: Callable[[Any], Report], owner: Any, batches: Any
    ) -> Iterator[Any] | None:
        """The same batches, each of which is reported."""
        if not (watched := _watched_fit(session.events())):
            return None
        report = report_for(owner)
        lines = watched.lines if report is JaxFit.loaded else None

        def taking(events: Events, args: Args, kwargs: Any) -> tuple[JaxFit, float] | None:
            if not ((fit := _watched_fit(events)) and events.run):
                return None
            if lines:
                lines.begin()
            return fit, thread_time()

        def taken(events: Events, began: Any, data: Any, start: float, end: float) -> None:
            cpu_s = thread_time() - began[1]
            if lines:
                lines.end(end - start, cpu_s)
            report(began[0], data, start, end, cpu_s)

        def ran_out(*_: Any) -> None:
            if lines:
                lines.cancel()

        take = observer(session, taken, before=taking, failed=ran_out, is_inner=True)(next)
        return map(take, itertools.repeat(iter(batches)))

    def reporting(report_for: Callable[[Any], Report], original: Function) -> Function:
        def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
            batches = original(owner, *args, **kwargs)
            return (
                session.faults.guard("step timing", observe, report_for, owner, batches) or batches
            )

        return wrapper

    def handing_over(epochs: Any) -> Report:
        can_stack = "super_batch" in signature(epochs.data_adapter.get_jax_iterator).parameters
        return partial(JaxFit.handed_over, is_stacked=can_stack and epochs.steps_per_execution > 1)

    patches.wrap(JAXEpochIterator, "_get_iterator", partial(reporting, handing_over))
    for adapter in DataAdapter.__subclasses__():
        patches.wrap(adapter, "get_jax_iterator", partial(reporting, lambda _: JaxFit.loaded))


def _hook_single_steps(session: Session, patches: Patches) -> None:
    """`train_on_batch` waits for its result, so it is a step like one that the user marks."""

    def begins(events: Events, args: Args, kwargs: Any) -> Args | None:
        shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree_util.tree_leaves(args[1:2])]
        examples = next((shape[0] for shape in shapes if shape), None)
        return args if events.begin_mark(examples) else None

    def ended(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        events.end_mark(end, has_failed=isinstance(result, BaseException))
        if (run := events.run) and not run.is_located:
            run.facts.compiled_at = origin_of(args[0])
            run.locate(lambda: locate(args[0]))

    observed = observer(session, ended, before=begins, failed=ended)
    patches.wrap(keras.Model, "train_on_batch", observed)
