"""Sees fetches, steps and collectives under a `tf.distribute` strategy."""

import threading
from functools import partial
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator
from tensorflow.python.distribute import (
    cross_device_ops,
    cross_device_utils,
    input_lib,
    mirrored_run,
)

from uplift_nb._core.workers import UNTIMED_SYNC
from uplift_nb._frameworks import recorded_job
from uplift_nb._frameworks.tensorflow import eager_ops, markers, placement
from uplift_nb._frameworks.tensorflow.distribute import marking
from uplift_nb._frameworks.tensorflow.distribute.marking import PROBE, this_worker
from uplift_nb._frameworks.tensorflow.graph_facts import Facts
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed
from uplift_nb._frameworks.tensorflow.tfdata.fetches import Fetches, if_eager
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import (
    FORWARD,
    UPDATE,
    Batches,
    Call,
    Collective,
    EagerBegan,
    EagerWork,
    Event,
    Fetch,
)
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events
from uplift_nb._recorder.tracker import Cycle

_NO_STAGES = (
    "TensorFlow gives none under tf.distribute, so only the pipeline's Python functions were "
    'timed; `experiment("read-vs-decode")` measures the pipeline alone'
)
_NO_MARKER = (
    "the step's collectives are inside XLA, or it was traced before recording began, so they could "
    "not be timed"
)


def obstacle(replayed: RunLog | None) -> str | None:
    """Why this process cannot train for an experiment. `replayed` is the run whose step it is."""
    if this_worker():
        return (
            "This process is one of several workers. Its steps would wait for the others for ever, "
            "so it cannot train alone."
        )
    if replayed and replayed.kind == "loop" and replayed.facts.is_distributed:
        return (
            "The last run's step takes batches that a strategy has split over its replicas, so it "
            "cannot be called again as it was."
        )
    return None


class _Local(threading.local):
    sync_s = nan  # in eager collectives, inside the fetch or the step that is being observed
    fetch_s = 0.0  # in the devices' own iterators, inside that fetch
    replica_events: list[Event] | None = None  # of the replicas' threads, inside that step


class Strategies:
    def __init__(self, session: Session, fetches: Fetches) -> None:
        self.is_stale = True  # a call may have added to the markers' totals unobserved
        self._session = session
        self._fetches = fetches
        self._reader = markers.Reader()
        self._local = _Local()

    def catch_up(self) -> None:
        self.is_stale = False
        if markers.is_used:
            self._session.faults.guard(PROBE, self._reader.take)

    def captured_feed(self, concrete: Any) -> Feed | None:
        """Call after the function has run, and so has taken a batch."""
        iterator = marking.captured_iterator(concrete)
        feed = None if iterator is None else self._fetches.feeds.of(iterator)
        if feed and feed.first_count is None:
            feed.first_count = max((self._session.faults.guard(PROBE, feed.taken) or 0) - 1, 0)
            self._session.events().learn()
        return feed

    def read_markers(self, facts: Facts) -> markers.Totals | None:
        """What the graph's markers have timed in the call that has just ended."""
        if not (facts.times_fetches or facts.times_collectives):
            return None
        self.is_stale = False
        return self._session.faults.guard(PROBE, self._reader.take)

    def emit_marked_fetch(
        self, events: Events, call: Call, feed: Feed, marked: markers.Totals, graph_start: float
    ) -> None:
        """Takes the fetch off the start of the call."""
        fetched = call.start + min(marked.fetch_s, call.end - graph_start)
        events.emit(Fetch(call.start, fetched, feed, marked.examples or nan))
        events.emit(Batches(max(round(marked.batches), 1), 0))
        call.start = fetched

    def describe(self, run: ActiveRun, cycle: Cycle) -> None:
        """Call during a run's first steps."""
        if any(getattr(feed, "is_distributed", False) for feed in cycle.feeds):
            run.facts.is_distributed = True
            run.facts.unavailable["stages"] = _NO_STAGES
            if run.log.input_probe:
                run.log.input_probe.overlaps = True
        if (cycle.sync_s >= 0 or cycle.hides_sync) and (worker := this_worker()):
            run.facts.worker = worker
            if cycle.hides_sync:
                run.facts.unavailable[UNTIMED_SYNC] = _NO_MARKER

    def install(self, patches: Patches) -> None:
        self._hook_iterators(patches)
        self._hook_fetches(patches)
        self._hook_eager_steps(patches)
        for name in ("all_reduce", "_all_gather"):
            marked = partial(marking.collectives, self._session.faults)
            patches.wrap(cross_device_utils.CollectiveReplicaLauncher, name, marked)
        self._hook_eager_collectives(patches)

    def _emit_collectives(self, events: Events, **where: Any) -> None:
        seconds, self._local.sync_s = self._local.sync_s, nan
        if seconds >= 0:
            events.emit(Collective(seconds, **where))

    def _hook_iterators(self, patches: Patches) -> None:
        def note_dataset(events: Events, args: Args, iterator: Any, *_: float) -> None:
            own = getattr(args[0], "_datasets", [None])[0]
            iterator._dataset = getattr(args[0], "_original_dataset", own)

        observe = partial(observer, self._session)
        for kind in (input_lib.DistributedDataset, input_lib.DistributedDatasetsFromFunction):
            patches.wrap(kind, "__iter__", observe(note_dataset, is_inner=True, probe=PROBE))
            patches.wrap(kind, "__iter__", observe(self._fetches.created, before=if_eager))

    def _hook_fetches(self, patches: Patches) -> None:
        """Only a part of a distributed fetch waits for input.

        The rest is a fixed cost of the step, and a collective where the dataset ends: the workers
        agree each time on whether any has data left.
        """
        local, fetches = self._local, self._fetches

        def add_time(events: Events, args: Args, result: Any, start: float, end: float) -> None:
            local.fetch_s += end - start

        def begins(events: Events, args: Args, kwargs: Any) -> Feed | None:
            local.sync_s, local.fetch_s = nan, 0.0
            is_ours = type(args[0]) is input_lib.DistributedIterator
            return fetches.find_feed(events, args, kwargs) if is_ours else None

        def ended(
            report: Function, events: Events, feed: Feed, batch: Any, start: float, end: float
        ) -> None:
            report(events, feed, batch, start, end, local.fetch_s and end - start - local.fetch_s)
            self._emit_collectives(events, in_fetch=True)

        def failed(events: Events, feed: Feed, error: Any, start: float, end: float) -> None:
            self._emit_collectives(events)
            fetches.ran_out(events, feed, error, start, end)

        observe, base = partial(observer, self._session), input_lib.DistributedIteratorBase
        timing = observe(add_time, failed=add_time, is_inner=True, probe=PROBE)
        reports = {"get_next": fetches.fetched, "get_next_as_optional": fetches.fetched_optional}
        for name, report in reports.items():
            patches.wrap(OwnedMultiDeviceIterator, name, timing)
            patches.wrap(base, name, marking.make_fetch_marker(self._session))
            patches.wrap(base, name, observe(partial(ended, report), before=begins, failed=failed))

    def _hook_eager_collectives(self, patches: Patches) -> None:
        local = self._local

        def add_time(events: Events, args: Args, result: Any, start: float, end: float) -> None:
            if tf.executing_eagerly() and this_worker():
                local.sync_s = end - start + (local.sync_s if local.sync_s > 0 else 0.0)

        def begins(events: Events, args: Args, kwargs: Any) -> Args | None:
            local.sync_s = nan
            return if_eager(events, args, kwargs)

        observe = partial(observer, self._session)
        owner, name = cross_device_ops.CollectiveAllReduce, "_all_reduce_per_replica_values"
        patches.wrap(owner, name, observe(add_time, failed=add_time, is_inner=True, probe=PROBE))
        reporting = observe(lambda events, *_: self._emit_collectives(events), before=begins)
        patches.wrap(owner, name, reporting)

    def _hook_eager_steps(self, patches: Patches) -> None:
        """Each replica runs on a thread of its own, which must not be taken for another loop."""
        session, local = self._session, self._local

        def inherit(events: Events, args: Args, *_: Any) -> None:
            args[0]._uplift_nb_replica = local.replica_events

        def divert(events: Events, args: Args, kwargs: Any) -> Args:
            events.divert(getattr(args[0], "_uplift_nb_replica", None))
            return args

        def forget(*_: Any) -> None:
            session.threads.pop(threading.get_ident(), None)

        def begins(events: Events, args: Args, kwargs: Any) -> Args | None:
            if not tf.executing_eagerly():
                return None
            local.sync_s, local.replica_events = nan, []
            return args

        def failed(*_: Any) -> None:
            local.replica_events = None

        def ended(events: Events, args: Args, result: Any, start: float, end: float) -> None:
            inner, local.replica_events = local.replica_events or [], None
            # The update itself may have been handed back to this thread, where it is not seen.
            trains = any(getattr(event, "level", FORWARD) for event in inner)
            if trains and (events.tracker.cycle or not events.is_learning):
                events.emit(EagerBegan(start))
                session.faults.guard("eager timing", eager_ops.sample, session, events)
            key = id(getattr(args[1], "__code__", None))
            events.emit_work(Call(start, end, UPDATE if trains else FORWARD, key))
            if trains:
                events.emit(EagerWork(end, end, UPDATE))
            self._emit_collectives(events, call_end=end)
            run, tracker = events.run, events.tracker
            if trains and events.is_learning and run and tracker.cycle:
                if tracker.calls <= 1:
                    self.describe(run, tracker.cycle)
                if not events.fit:
                    recorded_job.note_eager_work(session, events)
                    run.locate(lambda: placement.locate(()))

        inside = partial(observer, session, is_inner=True, probe=PROBE)
        replica_thread = mirrored_run._MirroredReplicaThread
        patches.wrap(replica_thread, "__init__", inside(inherit))
        patches.wrap(replica_thread, "run", inside(forget, before=divert, failed=forget))
        stepping = observer(session, ended, before=begins, failed=failed)
        patches.wrap(mirrored_run, "_call_for_each_replica", stepping)
