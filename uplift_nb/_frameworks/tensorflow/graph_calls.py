"""Reports the calls of `tf.function`s, and inspects those of a run's first steps."""

import threading
import weakref
from functools import partial
from math import nan
from threading import get_ident
from time import perf_counter
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute.input_lib import DistributedIterator
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction

from uplift_nb._core.source import hide_frame, innermost, user_stack
from uplift_nb._frameworks import recorded_job
from uplift_nb._frameworks.tensorflow import eager_calls, placement, python_calls
from uplift_nb._frameworks.tensorflow.compiles import CompileWatcher, GraphCall, may_compile
from uplift_nb._frameworks.tensorflow.distribute.strategies import Strategies
from uplift_nb._frameworks.tensorflow.graph_facts import Facts, facts_by_id, facts_of
from uplift_nb._frameworks.tensorflow.graph_work import estimate_work
from uplift_nb._frameworks.tensorflow.step_parts import read_step
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed, Feeds
from uplift_nb._frameworks.user_functions import user_source
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import (
    UPDATE,
    Call,
    Collective,
    Continued,
    Evaluated,
    FirstUse,
    GraphFetch,
    HelperCall,
)
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import NOTABLE_HELPER_S, Events

# No call that is quicker than this has compiled, so its shapes need not be read.
QUICK_CALL_S = 0.003

# A call's positional and keyword arguments, and the iterator among them.
Context = tuple[Args, dict[str, Any], Feed | None]
_CALL, _GRAPH = (TfFunction, "_call"), (ConcreteFunction, "_call_flat")
_ARRAYS = (np.ndarray, tf.Tensor, np.generic, tf.Variable)

_keys: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class _Inside(threading.local):
    """What happened inside the call that is being observed."""

    graph: tuple[Args, float] | None = None  # the concrete function and its inputs, and its start
    trace_s: float | None = None  # None outside such a call, and while tracing


class GraphCalls:
    def __init__(self, session: Session, feeds: Feeds, strategies: Strategies) -> None:
        self._session = session
        self._feeds = feeds
        self._strategies = strategies
        self._compiles = CompileWatcher()
        self._inside = _Inside()
        # By id, the functions whose calls can be reported without a look at their graph.
        self._plain: dict[int, Facts | None] = {}

    def install(self, patches: Patches) -> None:
        observe = partial(observer, self._session)
        calls = observe(self._called, before=self._calling, failed=self._failed)
        # `_call` and not `__call__`, which also runs functions that were told to run eagerly.
        patches.wrap(*_CALL, calls)
        patches.wrap(ConcreteFunction, "_call_impl", calls)
        graphs = observe(self._ran_graph, failed=self._graph_failed, is_inner=True)
        patches.wrap(*_GRAPH, graphs)
        traces = observe(self._traced, before=self._tracing, failed=self._traced, is_inner=True)
        tracer = tracing_compilation, "_create_concrete_function"
        self._session.faults.guard("compile tracking", patches.wrap, *tracer, traces)

    def _calling(self, events: Events, args: Args, kwargs: dict[str, Any]) -> Context | None:
        state = context._context  # `tf.executing_eagerly`, without its three calls
        if not (state._thread_local_data.is_eager if state else tf.executing_eagerly()):
            return None
        self._inside.trace_s = 0.0
        if self._plain.get(id(args[0])):
            return args, kwargs, None
        events.rest.need(_GRAPH)
        if self._strategies.is_stale:
            self._strategies.catch_up()
        # A concrete function's arguments come as one tuple.
        for argument in args[1:] if isinstance(args[0], TfFunction) else args[1]:
            if type(argument) is OwnedIterator or type(argument) is DistributedIterator:
                is_new = id(argument) not in self._feeds.by_id
                feed = self._feeds.of(argument, counted=True)
                if is_new:
                    events.learn()
                    events.emit(FirstUse(feed, in_graph=True))
                return args, kwargs, feed
        return args, kwargs, None

    def _ran_graph(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        if self._inside.trace_s is None:
            self._strategies.is_stale = True
        else:
            self._inside.graph = (args, start)  # the outermost call returns last

    def _graph_failed(self, *_: Any) -> None:
        self._strategies.is_stale = True

    def _tracing(self, events: Events, *_: Any) -> tuple[float | None]:
        events.rest.end()
        before_s, self._inside.trace_s = self._inside.trace_s, None
        if before_s is None and self._plain and events.is_muted:
            before_s = 0.0  # the light hook does not say that it is inside a call
        self._plain.clear()
        return (before_s,)

    def _traced(self, events: Events, before: Any, result: Any, start: float, end: float) -> None:
        if before[0] is not None:
            self._inside.trace_s = before[0] + end - start

    def _failed(self, *_: Any) -> None:
        self._inside.graph = self._inside.trace_s = None

    def _called(
        self, events: Events, given: Context, result: Any, start: float, end: float
    ) -> None:
        inside = self._inside
        graph, trace_s, inside.graph, inside.trace_s = inside.graph, inside.trace_s, None, None
        if graph is None:
            if not (facts := self._plain.get(id(given[0][0]))):
                self._strategies.is_stale = True
            elif not events.fit:
                examples = _count_examples(events, *given[:2])
                events.emit_work(Call(start, end, facts.level, facts.key, None, examples))
                lighten = partial(self._lighten, events, id(given[0][0]), facts)
                events.rest.ask(_CALL, lighten=lighten)
            return
        (args, _, feed), (graph_args, graph_start) = given, graph
        concrete = graph_args[0]
        facts = facts_by_id.get(id(concrete)) or facts_of(concrete)
        if not facts.key:
            facts.key = _identify(args[0])
        if facts.fetches or facts.has_collectives:
            feed = (feed or self._strategies.captured_feed(concrete)) if facts.fetches else None
            call = Call(start, end, facts.level, facts.key)
            self._emit_with_inner_work(events, call, facts, feed, graph_start)
        else:
            feed = None
            is_model = not facts.level and facts.has_products
            is_helper = not (facts.level or facts.has_products)
            if is_model and (event := _read_model_call(events, graph_args[1], start, end)):
                events.emit(event)
            elif is_helper and (helper := _read_helper_call(events, args[0], start, end)):
                events.emit(helper)
            elif not events.fit:  # which announces its steps itself
                examples = _count_examples(events, *given[:2])
                events.emit_work(Call(start, end, facts.level, facts.key, None, examples))
        if not (run := events.run):
            return
        if facts.level == UPDATE and not (events.is_learning or run.facts.is_distributed):
            self._ask_for_rest(events, args[0], facts)
        is_first = events.is_learning and self._inspect(events, run, given, concrete, end)
        is_slow_xla = facts.xla and end - start > QUICK_CALL_S
        if is_first or trace_s or (is_slow_xla and may_compile(facts, graph_args[1], end - start)):
            trains = bool(facts.level or events.fit)
            seen = GraphCall(
                args[0], concrete, graph_args[1], feed, start, end, trace_s or 0.0, trains
            )
            self._session.faults.guard("compile tracking", self._compiles.note, events, run, seen)

    def _ask_for_rest(self, events: Events, function: Any, facts: Facts) -> None:
        """A `fit` times its steps itself, so there the calls need no hook at all."""
        if id(function) not in self._plain:
            self._plain[id(function)] = facts if _is_plain(function) else None
        if not self._plain[id(function)]:
            return
        feeds = events.tracker.feeds if events.fit else ()
        if feeds and all(isinstance(feed, Feed) and feed.has_fixed_examples for feed in feeds):
            events.rest.ask(_CALL, _GRAPH)
        elif facts.xla and facts.varying_inputs:
            events.rest.need(_GRAPH)  # only its inputs show that XLA compiles it again
        else:
            events.rest.ask(_GRAPH)

    def _lighten(self, events: Events, key: int, facts: Facts, hook: Any) -> Function:
        """For the step of a loop. A trace inside it empties `_plain`."""
        original, thread = hook.__wrapped__, get_ident()

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                if id(args[0]) != key or events.is_muted or get_ident() != thread:
                    return hook(*args, **kwargs)
                start = perf_counter()
                try:
                    events.is_muted = True
                    result = original(*args, **kwargs)
                except BaseException:
                    self._inside.graph = self._inside.trace_s = None
                    raise
                finally:
                    events.is_muted = False
            except BaseException as error:
                hide_frame(error)
                raise
            end = perf_counter()
            try:
                if key in self._plain:
                    examples = _count_examples(events, args, kwargs)
                    events.emit_work(Call(start, end, UPDATE, facts.key, None, examples))
                else:
                    self._called(events, (args, kwargs, None), result, start, end)
            except Exception as fault:
                self._session.faults.turn_off("step timing", fault)
            return result

        return wrapper

    def _emit_with_inner_work(
        self, events: Events, call: Call, facts: Facts, feed: Feed | None, graph_start: float
    ) -> None:
        """For a graph that fetches, or talks to other workers."""
        marked = self._strategies.read_markers(facts)
        if feed and marked and facts.times_fetches:
            self._strategies.emit_marked_fetch(events, call, feed, marked, graph_start)
        elif feed:
            probe = events.run and events.run.log.input_probe
            call.fetch = GraphFetch(
                feed,
                graph_start,
                1 if events.fit else feed.batches_per_call,
                probe.python_clock() if probe else 0.0,
                python_calls.take_longest_s(facts.clocks),
            )
        events.emit_work(call)
        if marked and facts.times_collectives:
            events.emit(Collective(min(marked.sync_s, call.end - graph_start), call.end))
        if facts.hides_collectives or (facts.times_collectives and not marked):
            events.emit(Collective())

    def _inspect(
        self, events: Events, run: ActiveRun, given: Context, concrete: Any, end: float
    ) -> bool:
        """Says whether the call trains in the run's first step."""
        tracker, facts, guard = events.tracker, facts_of(concrete), self._session.faults.guard
        if tracker.cycle and tracker.calls <= 1:
            self._strategies.describe(run, tracker.cycle)
        if facts.level == UPDATE and not events.fit:
            run.locate(lambda: placement.locate_graph(concrete.graph))
        if tracker.calls == 1 and facts.level and not events.fit:
            guard("eager timing", eager_calls.sample, self._session, events, run)
        if tracker.calls == recorded_job.NOTED_STEP and facts.level and not events.fit:
            (function, *arguments), keywords, _ = given
            if not isinstance(function, TfFunction):
                arguments, keywords = arguments[:2]
            noted = (function, tuple(arguments), keywords, facts.level == UPDATE)
            guard("noting the step", recorded_job.note_graph_call, self._session, events, *noted)
        if tracker.calls or not tracker.cycle:
            return False
        if tracker.cycle.work_end in (0.0, end):
            facts.work = facts.work or guard("work estimate", estimate_work, concrete) or _no_work
            run.facts.work.append(facts.work)
            if read := guard("reading the step", read_step, concrete):
                run.facts.step_parts.append(read)
            run.facts.is_step_opaque |= not read
        return bool(facts.level or events.fit)


def _count_examples(events: Events, args: Args, kwargs: dict[str, Any]) -> float:
    """In a loop with no dataset to count them: the length that all the call's arrays share."""
    if events.tracker.feeds:
        return nan
    leaves = tf.nest.flatten((args, kwargs))
    lengths = {next(iter(leaf.shape), 0) for leaf in leaves if isinstance(leaf, _ARRAYS)}
    return (len(lengths) == 1 and lengths.pop()) or nan


def _read_model_call(
    events: Events, inputs: Args, start: float, end: float
) -> Continued | Evaluated | None:
    """The step may take its result, as from a GAN's generator. Else a whole batch is validation.

    An agent acts on one example. A fetch or a mark puts any such call into its step.
    """
    run = events.run
    if not run or events.fit or events.is_marking:
        return None
    if run.takes_result(site := user_stack()):
        return None if events.tracker.feeds else Continued(start, end)
    examples = next(iter(inputs[0].shape), 0) if inputs else 0
    is_validation = examples > 1 and not record.could_possibly_record()  # as a gradient tape does
    return Evaluated(start, end, site, examples) if is_validation else None


def _read_helper_call(events: Events, function: Any, start: float, end: float) -> HelperCall | None:
    is_notable = events.run and not events.fit and end - start >= NOTABLE_HELPER_S
    if not is_notable or record.could_possibly_record():
        return None
    source = user_source(function) or innermost(user_stack())
    return HelperCall(start, end, events.classify_helper(source), source)


def _is_plain(function: Any) -> bool:
    """Whether each of its traces trains, and does nothing else that a hook would have to see."""
    return isinstance(function, TfFunction) and all(
        facts.level == UPDATE and not (facts.fetches or facts.has_collectives or facts.calls_python)
        for facts in map(facts_of, function._function_cache.values())
    )


def _identify(function: Any) -> int:
    """The same for a function that is made anew for each call from one line."""
    if function not in _keys:
        code = getattr(getattr(function, "python_function", None), "__code__", id(function))
        _keys[function] = hash((code, user_stack()))
    return _keys[function]


def _no_work(examples: float) -> None:
    return None
