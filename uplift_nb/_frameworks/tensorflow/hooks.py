"""Reports fetches, graph calls and eager training to the thread's tracker.

A step leaves the processor's caches cold, and each call of a Python function then costs about a
microsecond. So what runs in every step makes few of them.
"""

from collections.abc import Callable
from functools import partial
from math import nan
from threading import get_ident
from time import perf_counter
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, optional_ops
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute.input_lib import DistributedIterator
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction
from tensorflow.python.ops import resource_variable_ops, script_ops

from uplift_nb._frameworks import subject
from uplift_nb._frameworks.tensorflow import eager_ops, placement, python_calls
from uplift_nb._frameworks.tensorflow.compiles import CompileWatcher
from uplift_nb._frameworks.tensorflow.distribute.strategies import Strategies
from uplift_nb._frameworks.tensorflow.graph_facts import facts_by_id, facts_of
from uplift_nb._frameworks.tensorflow.graph_work import estimate_work
from uplift_nb._frameworks.tensorflow.tfdata import closing, describe
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feeds
from uplift_nb._recorder.hub import Hub, Watch
from uplift_nb._recorder.patching import Function, Patches, hide_frame, observer
from uplift_nb._recorder.tracker import FORWARD, GRADIENT, UPDATE

Args = tuple[Any, ...]


def install(hub: Hub, patches: Patches) -> None:
    feeds = Feeds(hub.faults)
    strategies = Strategies(hub, feeds)
    _hook_fetches(hub, patches, feeds, strategies)
    _hook_graph_calls(hub, patches, feeds, strategies)
    hub.faults.guard("timing under tf.distribute", strategies.install, patches)
    _hook_eager_training(hub, patches)
    hub.faults.guard("stage timing", _hook_stages, hub, patches)


def _is_eager(watch: Watch, args: Args) -> bool:
    """`tf.executing_eagerly`, without its three calls."""
    state = context._context
    return bool(state._thread_local_data.is_eager if state else tf.executing_eagerly())


def _hook_fetches(hub: Hub, patches: Patches, feeds: Feeds, strategies: Strategies) -> None:
    def fetching(watch: Watch, args: Args) -> bool:
        if not _is_eager(watch, args):
            return False
        if id(args[0]) not in feeds.by_id:
            watch.tracker.fetching(feeds.of(args[0]), in_graph=False)
        return True

    def fetched(watch: Watch, args: Args, batch: Any, start: float, end: float) -> None:
        feed, log = feeds.by_id[id(args[0])], watch.loop.log
        is_needed = watch.tracker is watch.loop and (log is None or log.calls <= subject.NOTED_STEP)
        watch.batch = batch if is_needed else None
        watch.tracker.fetched(feed, start, end, feed.examples_in(batch))

    def ran_out(watch: Watch, args: Args, error: BaseException, start: float, end: float) -> None:
        watch.tracker.fetched(feeds.of(args[0]), start, end, None)

    def fetched_optional(watch: Watch, args: Args, optional: Any, start: float, end: float) -> None:
        feed = feeds.by_id[id(args[0])]
        watch.optional = (id(optional), feed)
        watch.tracker.fetched(feed, start, end, nan)

    def is_batch(watch: Watch, args: Args) -> bool:
        return watch.optional is not None and watch.optional[0] == id(args[0])

    def unwrapped(watch: Watch, args: Args, batch: Any, start: float, end: float) -> None:
        feed, watch.optional = watch.optional[1], None
        watch.tracker.unwrapped(start, feed.examples_in(batch))

    def created(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.iterator_created(start, end)
        closing.time(args[0], partial(hub.faults.guard, "step timing", closed))

    def closed(start: float, end: float) -> None:
        watch = hub.watches.get(get_ident())
        if watch and not watch.busy:
            watch.tracker.iterator_closed(start, end)

    patches.wrap(
        OwnedIterator, "_next_internal", observer(hub, fetched, before=fetching, failed=ran_out)
    )
    patches.wrap(
        OwnedIterator, "get_next_as_optional", observer(hub, fetched_optional, before=fetching)
    )
    patches.wrap(optional_ops._OptionalImpl, "get_value", observer(hub, unwrapped, before=is_batch))
    patches.wrap(OwnedIterator, "_create_iterator", observer(hub, created, before=_is_eager))
    hub.faults.guard(
        "timing under tf.distribute",
        strategies.hook_fetches,
        *(patches, fetching, fetched, fetched_optional, ran_out),
    )


def _hook_graph_calls(hub: Hub, patches: Patches, feeds: Feeds, strategies: Strategies) -> None:
    compiles = CompileWatcher()

    def calling(watch: Watch, args: Args) -> bool:
        if not _is_eager(watch, args):
            return False
        watch.graph, watch.trace_s = None, 0.0
        if strategies.is_stale:
            strategies.catch_up()
        # A concrete function's arguments come as one tuple.
        for argument in args[1:] if isinstance(args[0], TfFunction) else args[1]:
            if type(argument) is OwnedIterator or type(argument) is DistributedIterator:
                is_new = id(argument) not in feeds.by_id
                watch.feed = feeds.of(argument, counted=True)
                if is_new:
                    watch.tracker.fetching(watch.feed, in_graph=True)
                break
        return True

    def called(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        graph, trace_s, feed = watch.graph, watch.trace_s, watch.feed
        watch.graph = watch.trace_s = watch.feed = None
        if graph is None:
            return
        concrete, inputs, graph_start = graph
        facts, tracker = facts_by_id.get(id(concrete)) or facts_of(concrete), watch.tracker
        feed = (feed or strategies.captured_feed(concrete)) if facts.fetches else None
        call = (id(args[0]), facts.level, start, end, feed, graph_start)
        if facts.times_fetches or facts.times_collectives:
            strategies.called(watch, facts, *call)
        else:
            tracker.called(*call)
        log, cycle = tracker.log, tracker.cycle
        if cycle and facts.hides_collectives:
            cycle.hides_sync = True
        if log and cycle and log.calls <= 1:
            strategies.describe(log, cycle)
        if cycle and facts.clocks:
            cycle.model_s = python_calls.take_longest_s(facts.clocks)
        if log is None or (log.kind == "fit" and cycle is None):
            return
        trains = facts.level != FORWARD or log.kind == "fit"
        if watch.loop.is_unlocated and facts.level == UPDATE:
            watch.loop.locate(lambda: placement.site_of_graph(concrete.graph))
        if log.calls == subject.NOTED_STEP and log.kind == "loop" and trains:
            function, *arguments, keywords = args
            if not isinstance(function, TfFunction):
                arguments, keywords = arguments[:2]
            noted = (hub, watch, function, tuple(arguments), keywords, facts.level == UPDATE)
            hub.faults.guard("noting the step", subject.note_graph_call, *noted)
        if not log.calls and cycle and cycle.work_end in (0.0, end):
            estimate = hub.faults.guard("work estimate", estimate_work, concrete)
            log.work.append(estimate or (lambda examples: None))
        if trace_s or (trains and not log.calls) or (facts.xla and facts.may_compile(inputs)):
            seen = (args[0], concrete, inputs, feed, start, end, trace_s, trains)
            hub.faults.guard("compile tracking", compiles.note, log, *seen)

    def note_graph(original: Function) -> Function:
        def wrapper(self: Any, tensor_inputs: Any, *args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            try:
                result = original(self, tensor_inputs, *args, **kwargs)
            except BaseException as error:
                strategies.is_stale = True
                hide_frame(error)
                raise
            watch = hub.watches.get(get_ident())
            if watch and watch.trace_s is not None:
                watch.graph = (self, tensor_inputs, start)  # the outermost call returns last
            else:
                strategies.is_stale = True
            return result

        return wrapper

    def note_trace(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            watch, start = hub.watch(), perf_counter()
            before, watch.trace_s = watch.trace_s, None
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                if before is not None:
                    watch.trace_s = before + perf_counter() - start

        return wrapper

    def failed(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        watch.graph = watch.trace_s = watch.feed = None

    # `_call` and not `__call__`, which also runs functions that were told to run eagerly.
    observed = observer(hub, called, before=calling, failed=failed, keywords=True)
    patches.wrap(TfFunction, "_call", observed)
    patches.wrap(ConcreteFunction, "_call_impl", observed)
    patches.wrap(ConcreteFunction, "_call_flat", note_graph)
    hub.faults.guard(
        "compile tracking",
        patches.wrap,
        tracing_compilation,
        "_create_concrete_function",
        note_trace,
    )


def _hook_eager_training(hub: Hub, patches: Patches) -> None:
    def tape_opened(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
        watch.tracker.tape_opened(start)
        subject.note_eager_work(hub, watch)

    def differentiating(watch: Watch, args: Args) -> bool:
        if not tf.executing_eagerly():
            return False
        hub.faults.guard("eager timing", eager_ops.sample, watch)
        return True

    def work(level: int) -> Callable[[Watch, Args, Any, float, float], None]:
        def worked(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
            watch.tracker.eager_work(level, start, end)
            if watch.loop.is_unlocated and level == UPDATE:
                watch.loop.locate(lambda: placement.site_of(args[:1]))
            subject.note_eager_work(hub, watch)

        return worked

    def is_trainable(watch: Watch, args: Args) -> bool:
        return bool(args[0].trainable and tf.executing_eagerly())

    patches.wrap(tf.GradientTape, "__enter__", observer(hub, tape_opened, before=_is_eager))
    patches.wrap(tf.GradientTape, "gradient", observer(hub, work(GRADIENT), before=differentiating))
    # Not its base class, whose methods TensorFlow has wrapped and copied here.
    for name in ("assign", "assign_add", "assign_sub"):
        patches.wrap(
            resource_variable_ops.ResourceVariable,
            name,
            observer(hub, work(UPDATE), before=is_trainable),
        )


def _hook_stages(hub: Hub, patches: Patches) -> None:
    def note_origin(original: Function) -> Function:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            hub.faults.guard("stage origins", describe.note_origin, self)

        return wrapper

    patches.wrap(dataset_ops.DatasetV2, "__init__", note_origin)
    patches.wrap(script_ops.FuncRegistry, "__call__", python_calls.timed)
