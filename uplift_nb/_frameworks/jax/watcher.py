"""Turns one thread's jitted calls and ops into the events of a loop."""

import weakref
from dataclasses import replace
from math import inf, nan
from time import perf_counter
from typing import Any

from uplift_nb._core.measurements import Compile, Eager
from uplift_nb._core.source import Source, Stack, user_stack
from uplift_nb._frameworks.jax import arguments, compiles
from uplift_nb._frameworks.jax.arguments import Arrays, refer_to
from uplift_nb._frameworks.jax.functions import Functions, Jitted, is_loop, is_op, is_product
from uplift_nb._frameworks.jax.hint import Hint
from uplift_nb._frameworks.jax.lineage import Lineage
from uplift_nb._frameworks.jax.queued import QueueMeter
from uplift_nb._frameworks.jax.results import Results, find_smallest
from uplift_nb._frameworks.jax.runs import JaxRun, read_step
from uplift_nb._recorder.events import (
    GRADIENT,
    UPDATE,
    Call,
    Compiled,
    Continued,
    Evaluated,
    HostTime,
)
from uplift_nb._recorder.loop_cycles import MOST_HELD
from uplift_nb._recorder.patching import Args
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import NOTABLE_HELPER_S, Events

# After a pause this long between two ops, the step's update is over and other work has begun.
LONGEST_GAP_S = 0.01
BETWEEN_OPS_S = 1e-3  # as a rule, at most

# The function, its positional and keyword arguments, and its result, which is None if it failed.
Called = tuple[Any, Args, dict[str, Any], Any]


class Watcher:
    """Make it on the thread that it stands for."""

    def __init__(self, session: Session) -> None:
        self.is_inside = False  # a call, so the calls that it makes are not events
        self.follows_ops = False
        self.queue_meter: QueueMeter | None = None  # while it is timing
        # Inside a library's wrapper around one jitted call: that call, with its start and end.
        self.wrapped: list[tuple[Called, float, float]] | None = None
        self.results = Results()
        self.differentiated_at = -inf  # eagerly or in a trace
        self._session = session
        self._compiled_at = self._gradient_at = -inf
        self._functions = Functions(session.faults)
        self._lineage = Lineage()
        self._hint = Hint()
        self._op_compiles = compiles.OpCompiles()
        self._eager: Jitted | None = None  # the gradient that is being taken op by op
        self._tail_left = 0  # calls that the step has yet to make
        self._tail = (0.0, 0.0)  # the start and end of those so far
        self._gradient_site: Stack = ()  # an eager backward pass runs its ops from there
        # Of a model that is evaluated op by op, with the gradient that it came after.
        self._first_product: tuple[float, Stack, Arrays] = (nan, (), Arrays())
        self._run: JaxRun | None = None
        self._steady: set[Jitted] = set()  # whole steps of that run, with nothing left to learn

    def note_call(self, events: Events, called: Called, start: float, end: float) -> None:
        function, args, kwargs, result = called
        jitted = self._functions.find(function, args, kwargs)
        if jitted in self._steady and not (events.is_muted or events.is_marking):
            results, key = self.results, id(jitted)
            examples = jitted.batch.count_examples(args, kwargs)
            self._gradient_at, results.latest, results.key = start, result, key
            events.emit_work(Call(start, end, UPDATE, key, None, examples))
            results.latest = None
            return
        if jitted is None:
            if is_op(function) and not (is_loop(function) and self._is_outside_gradient(events)):
                self._note_op(events, called, start, end)
                return
            if events.is_muted and not events.is_marking:
                return
            jitted = self._functions.add(*called, has_gradient=self.differentiated_at > start)
        compiled, given = None, (args, kwargs)
        if self._compiled_at > start or jitted.signature is None:
            noted = events, jitted, called, start, end
            compiled = self._session.faults.guard("compile tracking", self._note_signature, *noted)
        if events.is_muted or events.fit:
            self._note_trainers_call(events, jitted, compiled)
            return
        examples = jitted.batch.count_examples(args, kwargs)
        if jitted.program.has_gradient:
            self._begin_gradient(events, jitted, (given, jitted.take_captured()), start)
            self._end_gradient(events, jitted, result, start, end, examples)
        elif not self._note_other_work(events, jitted, given, result, start, end):
            self._time_queued(jitted.source.function, result, start, jitted.program.is_model)
            if jitted.program.is_model and (site := self._find_validation_site(events, jitted)):
                events.emit(Evaluated(start, end, site, examples, compiled))
                self._launch(events, id(jitted), result, end, validates=True)
                return
            if events.run and not compiled:
                _note_holding_up(events, jitted, start, end - start)
            jitted.count_call(start)
            compiled = compiled and replace(compiled, trains=events.is_marking)
        if compiled:
            events.emit(Compiled(compiled))
        if not (jitted.trains or events.is_marking or events.run):
            self._hint.note_call(jitted, given, result)

    def _is_outside_gradient(self, events: Events) -> bool:
        """Not in either pass of an eager one, nor in a trainer's step."""
        is_watched = not (self._eager or events.is_muted or events.fit)
        return is_watched and not self._functions.has_eager_gradient(user_stack())

    def _is_in_step(self) -> bool:
        # A step that only accumulates gradients makes fewer calls than one that updates.
        has_paused = self._tail_left and perf_counter() - self._tail[1] > BETWEEN_OPS_S
        return self.is_inside or (self.follows_ops and not has_paused) or self.wrapped is not None

    def _note_op(self, events: Events, called: Called, start: float, end: float) -> None:
        function, args, _, result = called
        if self._compiled_at > start:
            self._note_op_compile(events, start, self._compiled_at)
        if events.is_muted or events.fit:
            return
        is_in_step = self._note_other_work(events, None, args, result, start, end) or self._eager
        if is_in_step or not events.run:
            return
        self._time_queued(None, result, start, is_model := is_product(function))
        if not is_model:
            return
        stack = user_stack()
        if stack != self._gradient_site and self._find_validation_site(events, stack):
            # Each batch begins at the same line, with the same weights.
            gradient_at, first_stack, operands = self._first_product
            is_first = gradient_at != self._gradient_at
            if is_first:
                self._first_product = self._gradient_at, stack, refer_to(args)
            is_first |= stack == first_stack and any(operands.get(id(a)) is a for a in args)
            site = events.run.input_lines.cut_to_callee(stack)
            events.emit(Evaluated(start, end, site, goes_on=not is_first))
            self._launch(events, 0, result, end, validates=True)
            if is_first and (validation := events.run and events.run.validation):
                validation.facts.eager = Eager(nan, nan)

    def _note_signature(
        self, events: Events, jitted: Jitted, called: Called, start: float, end: float
    ) -> Compile | None:
        """Also describes the compile, if the call made one."""
        before, jitted.signature = jitted.signature, arguments.read_signature(*called[:3])
        if self._compiled_at < start:
            return None
        self._op_compiles.close()
        return compiles.describe(events, jitted, before, start, self._compiled_at, end)

    def _note_trainers_call(self, events: Events, jitted: Jitted, compiled: Compile | None) -> None:
        """A trainer such as Keras's announces its steps itself."""
        if not (compiled or events.is_learning) or not _is_in_trainers_step(events):
            return
        if compiled:
            events.emit(Compiled(compiled))
        if events.fit and events.run and not events.tracker.calls:
            self._session.faults.guard("reading the step", read_step, events.run, jitted)

    def note_compile(self, events: Events, start: float, end: float) -> None:
        """Call when XLA has compiled anything."""
        self._compiled_at = end
        self._steady.clear()
        if self._run and self._run.meter:
            self._run.meter.add_compile(end - start)
        if not self.is_inside:
            self._note_op_compile(events, start, end)

    def _note_op_compile(self, events: Events, start: float, end: float) -> None:
        events.catch_up()
        cycle, is_trainers = events.tracker.cycle, events.is_muted or events.fit
        if not (_is_in_trainers_step(events) if is_trainers else cycle or events.run):
            return
        step = max(cycle.start if cycle else -inf, self._gradient_at)
        trains = bool(is_trainers or events.is_marking or self._eager or self.follows_ops)
        events.emit(self._op_compiles.describe(step, start, end, trains=trains))
        events.catch_up()

    def begin_eager_gradient(self, events: Events, args: Args) -> bool:
        """False for one inside another, or inside a trainer's step."""
        if events.is_muted or events.fit or self._eager:
            return False
        self._eager = self._functions.find_eager_gradient()
        # Newer JAX passes the arguments as one flattened tree.
        primals = [getattr(each, "vals", each) for each in args[1:]]
        self._begin_gradient(events, self._eager, primals, self.differentiated_at)
        self.follows_ops = bool((self._run and self._run.meter) or self._lineage.is_following)
        return True

    def end_eager_gradient(self, events: Events, end: float) -> None:
        jitted, self._eager = self._eager, None
        if jitted:
            self._end_gradient(events, jitted, None, self._gradient_at, end, nan)

    def _begin_gradient(self, events: Events, jitted: Jitted, given: Any, start: float) -> None:
        if self._tail_left:
            self._end_tail(events, None)
        self._gradient_at, self._gradient_site = start, jitted.stack
        self._lineage.note_gradient(given)
        if not jitted.is_settled and jitted.count_call(start) <= MOST_HELD:
            self._lineage.begin(jitted)
        if not jitted.trains or jitted.tail:
            self._steady.clear()
        if (own := self._run) and own.meter:
            own.meter.begin_gradient(jitted, start)
            own.meter = own.meter if own.meter.is_sampling else None

    def _end_gradient(
        self, events: Events, jitted: Jitted, result: Any, start: float, end: float, examples: float
    ) -> None:
        is_followed, results, own = self._lineage.is_following, self.results, self._run
        self._tail_left, self._tail = 0 if is_followed else jitted.tail, (end, end)
        self.follows_ops = bool(is_followed or jitted.tail)
        if is_followed:
            self._lineage.note_result(result)
        if own and own.meter:
            own.meter.add_call(result, end, is_op=False)
        if jitted.trains or is_followed:
            results.latest, results.key = result, id(jitted)
            level = UPDATE if jitted.trains else GRADIENT
            events.emit_work(Call(start, end, level, id(jitted), None, examples, is_followed))
            results.latest = None
        if events.is_marking:
            self._note_marked(events, jitted, result)
        elif jitted.trains and (run := events.run):
            if not own or own.active() is not run:
                self._run = own = JaxRun(self._session, run, results)
                run.is_in_step = self._is_in_step
                run.on_close.append(self._forget_steps)
                self._launch(events, id(jitted), result, end)
            if own.to_inspect > 0:
                own.inspect(events, run, jitted, result)
            elif not (jitted.tail or own.meter or self._lineage.has_origins):
                self._time_step(result)
                if not self.queue_meter:
                    self._steady.add(jitted)

    def _time_step(self, result: Any) -> None:
        """Call as a step ends. The queue is timed once all else is known of the run."""
        if self.queue_meter and not self.queue_meter.add_step(result, self._gradient_at):
            self.queue_meter = None
        elif (own := self._run) and own.to_inspect <= 0 and not own.meter:
            self.queue_meter = self.queue_meter or own.take_queue_meter()

    def _time_queued(self, name: str | None, result: Any, start: float, is_model: bool) -> None:
        """A model's call between steps is validation or a teacher's, which are timed as such."""
        if self.queue_meter and (is_model or not self.queue_meter.add_call(name, result, start)):
            self.queue_meter = None

    def _forget_steps(self) -> None:
        self._steady.clear()
        self.queue_meter = None

    def _note_other_work(
        self,
        events: Events,
        jitted: Jitted | None,
        given: Any,
        result: Any,
        start: float,
        end: float,
    ) -> bool:
        """For an op, or a function with no gradient. Says whether it is part of an update."""
        is_update = False
        if self._eager:
            if self._lineage.is_following:
                self._lineage.note_result(result)
        elif jitted and jitted.program.keeps_weights:
            if self._lineage.is_following:
                self._lineage.hand_back(given, result)
        elif (
            self._tail_left
            and start - self._tail[1] > LONGEST_GAP_S
            and user_stack() != self._gradient_site
        ):
            self._end_tail(events, None)
        elif self._tail_left:
            is_update, self._tail, self._tail_left = True, (self._tail[0], end), self._tail_left - 1
            if not self._tail_left:
                self._end_tail(events, result)
                self._time_step(result)
        elif self._lineage.is_following and self._lineage.pass_on(given, result):
            is_update = True
            events.emit(Continued(start, end))
        if (is_update or self._eager) and self._run and self._run.meter:
            site = self._eager.stack if self._eager else ()
            self._run.meter.add_call(result, end, is_op=jitted is None, site=site)
        if not self._eager:
            self.follows_ops = bool(self._tail_left or self._lineage.is_following)
        if events.is_marking:
            self._note_marked(events, jitted, result)
        return is_update

    def _end_tail(self, events: Events, result: Any) -> None:
        self._tail_left = 0
        events.emit(Continued(*self._tail))
        if result is not None:  # or else it was cut short, and there is nothing to wait for
            self._launch(events, 1, result, self._tail[1])

    def _note_marked(self, events: Events, jitted: Jitted | None, result: Any) -> None:
        """The end of the mark will wait for it."""
        smallest = find_smallest(result)
        self.results.marked.extend(map(weakref.ref, smallest))
        if jitted:
            self.results.latest = smallest  # even if the user drops it
        if (run := events.run) and not run.facts.framework:
            self._run = JaxRun(self._session, run, self.results)
        if run and (own := self._run) and own.active() is run and own.to_inspect > 0:
            own.inspect(events, run, jitted, result)

    def _launch(
        self, events: Events, key: int, result: Any, end: float, *, validates: bool = False
    ) -> None:
        if (run := events.run) and run.fence and self._run and self._run.active() is run:
            self.results.latest, self.results.key = result, key
            run.fence.launched(end, validates)
            self.results.latest = None

    def _find_validation_site(self, events: Events, key: Jitted | Stack) -> Stack:
        run, own = events.run, self._run
        is_own = run and own and own.active() is run and not events.is_marking
        return own.find_validation_site(run, key) if run and own and is_own else ()


def _note_holding_up(events: Events, jitted: Jitted, start: float, seconds: float) -> None:
    """No stack sample is taken inside a call, so its time on the host is reported."""
    if jitted.program.is_model:  # such as a teacher
        events.emit(HostTime(start, seconds, "model", Source()))
    elif seconds >= NOTABLE_HELPER_S:
        events.emit(HostTime(start, seconds, events.classify_helper(jitted.source), jitted.source))


def _is_in_trainers_step(events: Events) -> bool:
    """Not in a callback of `fit`, which may evaluate or predict."""
    events.catch_up()
    is_watched = not events.is_muted if events.fit else events.is_marking
    return bool(is_watched and events.tracker.cycle and (events.is_marking or events.run))
