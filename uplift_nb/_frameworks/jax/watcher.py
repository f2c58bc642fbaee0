"""Turns one thread's jitted calls and ops into the events of a loop."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import inf, nan
from typing import Any

from uplift_nb._core.measurements import Compile
from uplift_nb._core.source import Stack, innermost, user_stack
from uplift_nb._frameworks import recorded_loop
from uplift_nb._frameworks.jax import arguments, compiles, placement, step_parts
from uplift_nb._frameworks.jax.eager import EagerMeter
from uplift_nb._frameworks.jax.functions import Functions, Jitted, is_op
from uplift_nb._frameworks.jax.lineage import Lineage, Suspect
from uplift_nb._frameworks.jax.results import Results, find_smallest
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import GRADIENT, UPDATE, Call, Compiled, Continued, Evaluated
from uplift_nb._recorder.loop import MOST_HELD
from uplift_nb._recorder.patching import Args
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# A run's first calls are looked at closely.
INSPECTED_CALLS = 24
# After a pause this long between two ops, the step's update is over and other work has begun.
LONGEST_GAP_S = 0.01
# A function that has been called this often is in a loop.
SUSPECT_CALL = 20
UNRECOGNISED = """\
uplift_nb: the loop at {place} may be training, but no gradient is seen to update its weights. \
To record it, mark each step:
    with uplift_nb.step():
        ..."""


class Watcher:
    """Make it on the thread that it stands for."""

    has_hinted = False  # in this process

    def __init__(self, session: Session) -> None:
        self.is_inside = False  # a call, so the calls that it makes are not events
        self.follows_ops = False
        self.results = Results()
        self.differentiated_at = -inf  # eagerly or in a trace
        self._session = session
        self._compiled_at = self._gradient_at = -inf
        self._functions = Functions()
        self._lineage = Lineage()
        self._op_compiles = compiles.OpCompiles()
        self._eager: Jitted | None = None  # the gradient that is being taken op by op
        self._tail_left = 0  # calls that the step has yet to make
        self._tail = (0.0, 0.0)  # the start and end of those so far
        self._suspects: dict[Jitted, Suspect] = {}
        # The rest is about the run that JAX trains.
        self._run: Callable[[], ActiveRun | None] = lambda: None
        self._to_inspect = 0
        self._inspected: set[Jitted] = set()
        self._meter: EagerMeter | None = None
        self._validation_sites: dict[Jitted, Stack | None] = {}

    def note_call(
        self,
        events: Events,
        function: Any,
        args: Args,
        kwargs: dict[str, Any],
        result: Any,
        start: float,
        end: float,
    ) -> None:
        """`result` is None if it failed."""
        jitted = self._functions.find(function, args, kwargs)
        if jitted is None:
            if is_op(function):
                if self._compiled_at > start:
                    self._note_op_compile(events, start, self._compiled_at)
                if not (events.is_muted or events.fit):
                    self._note_other_work(events, None, args, result, start, end)
                return
            if events.is_muted and not events.is_marking:
                return
            traced = self.differentiated_at > start
            jitted = self._functions.add(function, args, kwargs, result, has_gradient=traced)
        compiled = None
        if self._compiled_at > start or jitted.signature is None:
            call = (function, args, kwargs)
            compiled = self._session.faults.guard(
                "compile tracking", self._describe_compile, events, jitted, call, start, end
            )
        if events.is_muted or events.fit:
            self._note_trainers_call(events, jitted, compiled)
            return
        examples = jitted.batch.count_examples(args, kwargs)
        if jitted.program.has_gradient:
            self._begin_gradient(events, jitted, (args, kwargs), start)
            self._end_gradient(events, jitted, result, start, end, examples)
        elif not self._note_other_work(events, jitted, (args, kwargs), result, start, end):
            if site := self._find_validation_site(events, jitted):
                events.emit(Evaluated(start, end, site, examples, compiled))
                self._launch(events, id(jitted), result, end, validates=True)
                return
            compiled = compiled and replace(compiled, trains=events.is_marking)
        if compiled:
            events.emit(Compiled(compiled))
        if not (jitted.trains or events.is_marking or events.run):
            self._look_for_loop(jitted, (args, kwargs), result, start)

    def _describe_compile(
        self, events: Events, jitted: Jitted, call: Any, start: float, end: float
    ) -> Compile | None:
        if self._compiled_at < start:
            jitted.signature = arguments.read_signature(*call)
            return None
        self._op_compiles.close()
        return compiles.describe(events, jitted, call, start, self._compiled_at, end)

    def _note_trainers_call(self, events: Events, jitted: Jitted, compiled: Compile | None) -> None:
        """A trainer such as Keras's announces its steps itself."""
        if not (compiled or events.is_learning) or not _is_in_trainers_step(events):
            return
        if compiled:
            events.emit(Compiled(compiled))
        if events.fit and events.run and not events.tracker.calls:
            self._read_step(events.run, jitted)

    def note_compile(self, events: Events, start: float, end: float) -> None:
        """Call when XLA has compiled anything."""
        self._compiled_at = end
        if not self.is_inside:
            self._note_op_compile(events, start, end)

    def _note_op_compile(self, events: Events, start: float, end: float) -> None:
        events.catch_up()
        cycle, is_trainers = events.tracker.cycle, events.is_muted or events.fit
        if not (_is_in_trainers_step(events) if is_trainers else cycle or events.run):
            return
        step = max(cycle.start if cycle else -inf, self._gradient_at)
        trains = bool(is_trainers or events.is_marking or self._eager or self._tail_left)
        trains |= self._lineage.is_following
        events.emit(self._op_compiles.describe(step, start, end, trains=trains))
        events.catch_up()

    def begin_eager_gradient(self, events: Events, args: Args) -> bool:
        """False for one inside another, or inside a trainer's step."""
        if events.is_muted or events.fit or self._eager:
            return False
        self._eager = self._functions.find_eager_gradient()
        primals = getattr(args[1], "vals", args[1:]) if len(args) > 1 else ()
        self._begin_gradient(events, self._eager, primals, self.differentiated_at)
        self.follows_ops = bool(self._meter or self._lineage.is_following)
        return True

    def end_eager_gradient(self, events: Events, end: float) -> None:
        jitted, self._eager = self._eager, None
        if jitted:
            self._end_gradient(events, jitted, None, self._gradient_at, end, nan)

    def _begin_gradient(self, events: Events, jitted: Jitted, given: Any, start: float) -> None:
        if self._tail_left:
            self._end_tail(events, None)
        self._gradient_at = start
        self._lineage.note_gradient(given)
        if not jitted.trains:
            jitted.count_call(start)
            if jitted.calls <= MOST_HELD:
                self._lineage.begin(jitted)
        if meter := self._meter:
            meter.begin_gradient(jitted, start, self._compiled_at)
            self._meter = meter if meter.is_sampling else None

    def _end_gradient(
        self, events: Events, jitted: Jitted, result: Any, start: float, end: float, examples: float
    ) -> None:
        results, is_followed = self.results, self._lineage.is_following
        if is_followed:
            self._lineage.note_result(result)
        elif not jitted.trains:
            self._note_marked(events, result, is_op=False)
            return
        if self._meter:
            self._meter.add_call(result, end, is_op=False)
        self._tail_left, self._tail = jitted.tail, (end, end)
        self.follows_ops = bool(is_followed or jitted.tail)
        results.latest, results.key = result, id(jitted)
        level = UPDATE if jitted.trains else GRADIENT
        events.emit_work(Call(start, end, level, id(jitted), None, examples, not jitted.trains))
        results.latest = None
        if (run := events.run) and jitted.trains and (self._to_inspect or self._run() is not run):
            self._inspect(events, run, jitted, result, end)
        if events.is_marking:
            self._note_marked(events, result, is_op=False)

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
        elif self._tail_left and start - self._tail[1] > LONGEST_GAP_S:
            self._end_tail(events, None)
        elif self._tail_left:
            is_update, self._tail, self._tail_left = True, (self._tail[0], end), self._tail_left - 1
            if not self._tail_left:
                self._end_tail(events, result)
        elif self._lineage.is_following and self._lineage.pass_on(given, result):
            is_update = True
            events.emit(Continued(start, end))
        if self._meter and (is_update or self._eager):
            site = self._eager.stack if self._eager else ()
            self._meter.add_call(result, end, is_op=jitted is None, site=site)
        if not self._eager:
            self.follows_ops = bool(self._tail_left or self._lineage.is_following)
        self._note_marked(events, result, is_op=jitted is None)
        return is_update

    def _end_tail(self, events: Events, result: Any) -> None:
        self._tail_left = 0
        events.emit(Continued(*self._tail))
        self._launch(events, -self.results.key, result, self._tail[1])

    def _note_marked(self, events: Events, result: Any, *, is_op: bool) -> None:
        """The end of the mark will wait for it."""
        if not events.is_marking:
            return
        smallest = find_smallest(result)
        self.results.marked.extend(map(weakref.ref, smallest))
        self.results.latest = smallest if not is_op else self.results.latest
        if (run := events.run) and not run.facts.framework:
            self._adopt(run)
            run.locate(lambda: placement.locate(result, is_float32=False))

    def _launch(
        self, events: Events, key: int, result: Any, end: float, *, validates: bool = False
    ) -> None:
        if (run := events.run) and run.fence and run is self._run():
            self.results.latest, self.results.key = result, key
            run.fence.launched(end, validates)
            self.results.latest = None

    def _find_validation_site(self, events: Events, jitted: Jitted) -> Stack | None:
        """None for a helper, and for a model whose output the step takes, such as a teacher."""
        run = events.run
        if not (jitted.program.has_products and run and run is self._run()) or events.is_marking:
            return None
        if jitted not in self._validation_sites:
            stack = user_stack()
            self._validation_sites[jitted] = None if run.input_lines.feeds_step(stack) else stack
        return self._validation_sites[jitted]

    def _adopt(self, run: ActiveRun) -> None:
        self._run, self._to_inspect = weakref.ref(run), INSPECTED_CALLS
        self._inspected, self._validation_sites = set(), {}
        self._meter = EagerMeter(run.facts)
        run.facts.framework = "JAX"
        run.use_device(self.results)
        run.on_close.append(self.results.forget)

    def _inspect(
        self, events: Events, run: ActiveRun, jitted: Jitted, result: Any, end: float
    ) -> None:
        if run is not self._run():
            self._adopt(run)
            self._launch(events, id(jitted), result, end)
        self._to_inspect -= 1
        if jitted not in self._inspected:
            self._inspected.add(jitted)
            self._read_step(run, jitted)
        run.locate(lambda: placement.locate(result, is_float32=jitted.program.is_float32))
        recorded_loop.note_update(self._session, events)

    def _read_step(self, run: ActiveRun, jitted: Jitted) -> None:
        self._session.faults.guard("reading the step", step_parts.read, run, jitted)

    def _look_for_loop(self, jitted: Jitted, given: Any, result: Any, start: float) -> None:
        if Watcher.has_hinted or not jitted.program.has_products:
            return
        if not jitted.program.has_gradient:
            jitted.count_call(start)
        if jitted.calls == SUSPECT_CALL:
            self._suspects[jitted] = Suspect(given, result)
        elif suspect := self._suspects.pop(jitted, None):
            Watcher.has_hinted = suspect.seems_to_learn(
                given, has_gradient=jitted.program.has_gradient
            )
            if Watcher.has_hinted:
                with suppress(Exception):
                    print(UNRECOGNISED.format(place=innermost(user_stack()).place), file=sys.stderr)


def _is_in_trainers_step(events: Events) -> bool:
    """Not in a callback of `fit`, which may evaluate or predict."""
    events.catch_up()
    is_watched = not events.is_muted if events.fit else events.is_marking
    return bool(is_watched and events.tracker.cycle and (events.is_marking or events.run))
