"""What is found out about a loop's run, once JAX is known to train in it."""

import weakref
from collections.abc import Hashable
from typing import Any

import jax

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source, Stack, user_stack
from uplift_nb._frameworks import recorded_loop
from uplift_nb._frameworks.jax import callbacks, placement
from uplift_nb._frameworks.jax.conversion import ConversionMeter
from uplift_nb._frameworks.jax.eager import EagerMeter
from uplift_nb._frameworks.jax.functions import Jitted
from uplift_nb._frameworks.jax.queued import QueueMeter
from uplift_nb._frameworks.jax.results import Results
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# A run's first calls are looked at closely.
INSPECTED_CALLS = 24
_DEBUG_MODES = ("jax_debug_nans", "jax_debug_infs")


class JaxRun:
    def __init__(self, session: Session, run: ActiveRun, results: Results) -> None:
        self.active = weakref.ref(run)
        self.to_inspect = INSPECTED_CALLS
        self.meter: EagerMeter | None = EagerMeter(run.facts)
        self._queue_meter: QueueMeter | None = QueueMeter(run.input_lines)
        self._conversion = ConversionMeter()
        self._session = session
        self._read: set[Jitted] = set()
        self._validation_sites: dict[Hashable, Stack] = {}
        run.facts.framework = "JAX"
        run.facts.step_parts += [self._queue_meter.parts, self._conversion.parts]
        run.use_device(results)
        run.on_close.append(results.forget)

    def inspect(self, events: Events, run: ActiveRun, jitted: Jitted | None, result: Any) -> None:
        """Call after a training call. `jitted` is None for an op in a marked step."""
        self.to_inspect -= 1
        if jitted and jitted not in self._read:
            self._read.add(jitted)
            self._session.faults.guard("reading the step", read_step, run, jitted)
        if jitted and jitted.conversion:
            self._conversion.add_call(jitted.conversion)
        is_float32 = bool(jitted and jitted.program.is_float32)
        run.locate(lambda: placement.locate(result, is_float32=is_float32))
        recorded_loop.note_update(self._session, events, _find_data(events))

    def take_queue_meter(self) -> QueueMeter | None:
        """There is one for each run."""
        meter, self._queue_meter = self._queue_meter, None
        return meter

    def find_validation_site(self, run: ActiveRun, key: Hashable) -> Stack:
        """Empty for a model whose output the step takes, such as a teacher."""
        if key not in self._validation_sites:
            stack = user_stack()
            self._validation_sites[key] = () if run.takes_result(stack) else stack
        return self._validation_sites[key]


def read_step(run: ActiveRun, jitted: Jitted) -> None:
    facts, program = run.facts, jitted.program
    facts.work.append(lambda examples: program.work)
    facts.is_step_opaque |= not program.is_read
    facts.step_parts += [lambda steps: program.slow_parts, callbacks.time(run, program.callbacks)]
    if modes := tuple(mode for mode in _DEBUG_MODES if getattr(jax.config, mode)):
        checks = StepPart("debugging", Source(), program.results, settings=modes)
        facts.step_parts.append(lambda steps: [checks])


def _find_data(events: Events) -> Any:
    """The DataLoader or tf.data dataset whose batches the step takes."""
    feeds: Any = events.tracker.feeds
    if len(feeds) != 1:
        return None
    if hasattr(feeds[0], "loader"):
        return feeds[0].loader()
    return getattr(feeds[0].iterator(), "_dataset", None)
