"""Sees fetches, steps and collectives under a `tf.distribute` strategy."""

import functools
import threading
from math import nan
from time import perf_counter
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
from uplift_nb._frameworks import subject
from uplift_nb._frameworks.tensorflow import eager_ops, markers, placement
from uplift_nb._frameworks.tensorflow.distribute import marking
from uplift_nb._frameworks.tensorflow.distribute.marking import PROBE, this_worker
from uplift_nb._frameworks.tensorflow.graph_facts import Facts
from uplift_nb._frameworks.tensorflow.tfdata import closing
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed, Feeds
from uplift_nb._recorder.hub import Hub, Watch
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.patching import (
    After,
    Before,
    Failed,
    Function,
    Patches,
    hide_frame,
    observer,
)
from uplift_nb._recorder.tracker import FORWARD, UPDATE, Cycle, Tracker

Args = tuple[Any, ...]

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
    if replayed and replayed.kind == "loop" and replayed.is_distributed:
        return (
            "The last run's step takes batches that a strategy has split over its replicas, so it "
            "cannot be called again as it was."
        )
    return None


class _Replica(Tracker):
    """Notes how far a replica's thread goes toward training, for the thread that waits on it."""

    level = FORWARD

    def eager_work(self, level: int, start: float, end: float) -> None:
        self.level = max(self.level, level)

    def called(self, key: int, level: int, *_: Any) -> None:
        self.level = max(self.level, level)


class _Local(threading.local):
    sync_s = nan  # in eager collectives, inside the fetch or the step that is being observed
    fetch_s = 0.0  # in the devices' own iterators, inside that fetch
    replica: _Replica | None = None


class Strategies:
    def __init__(self, hub: Hub, feeds: Feeds) -> None:
        self.is_stale = True  # a call may have added to the totals unobserved
        self._hub = hub
        self._feeds = feeds
        self._reader = markers.Reader()
        self._local = _Local()

    def catch_up(self) -> None:
        self.is_stale = False
        if markers.is_used:
            self._hub.faults.guard(PROBE, self._reader.take)

    def captured_feed(self, concrete: Any) -> Feed | None:
        """Call after the function has run, and so has taken a batch."""
        iterator = marking.captured_iterator(concrete)
        feed = None if iterator is None else self._feeds.of(iterator)
        if feed and feed.first_count is None:
            feed.first_count = max((self._hub.faults.guard(PROBE, feed.taken) or 0) - 1, 0)
        return feed

    def called(
        self,
        watch: Watch,
        facts: Facts,
        key: int,
        level: int,
        start: float,
        end: float,
        feed: Feed | None,
        graph_start: float,
    ) -> None:
        """In place of `Tracker.called`, for a graph with markers."""
        tracker, totals = watch.tracker, self._hub.faults.guard(PROBE, self._reader.take)
        self.is_stale = False
        if totals is None:
            tracker.called(key, level, start, end, feed, graph_start)
            if tracker.cycle:
                tracker.cycle.hides_sync |= facts.times_collectives
            return
        if facts.times_fetches and feed:
            fetched = start + min(totals.fetch_s, end - graph_start)
            tracker.fetched(feed, start, fetched, totals.examples or nan)
            if tracker.cycle:
                tracker.cycle.batches = max(round(totals.batches), 1)
            start, feed = fetched, None
        tracker.called(key, level, start, end, feed, graph_start)
        if tracker.cycle and facts.times_collectives:
            is_work = tracker.cycle.work_end in (0.0, end)
            sync_s = min(totals.sync_s, end - graph_start)
            tracker.cycle.add_sync(sync_s, is_host=not is_work)

    def describe(self, log: RunLog, cycle: Cycle) -> None:
        """Call during a run's first steps."""
        if any(getattr(feed, "is_distributed", False) for feed in cycle.feeds):
            log.is_distributed = True
            log.unavailable["stages"] = _NO_STAGES
            if log.pipelines:
                log.pipelines.overlaps = True
        if (cycle.sync_s >= 0 or cycle.hides_sync) and (worker := this_worker()):
            log.worker = worker
            if cycle.hides_sync:
                log.unavailable[UNTIMED_SYNC] = _NO_MARKER

    def _take_sync(self, watch: Watch, *, is_host: bool) -> None:
        seconds, self._local.sync_s = self._local.sync_s, nan
        if seconds >= 0 and watch.tracker.cycle:
            watch.tracker.cycle.add_sync(seconds, is_host=is_host)

    def hook_fetches(
        self, patches: Patches, fetching: Before, fetched: After, optional: After, ran_out: Failed
    ) -> None:
        """Only a part of a distributed fetch waits for input.

        The rest is a fixed cost of the step, and a collective where the dataset ends: the workers
        agree each time on whether any has data left.
        """
        local = self._local

        def timing(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                start = perf_counter()
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    local.fetch_s += perf_counter() - start

            return wrapper

        def begins(watch: Watch, args: Args) -> bool:
            local.sync_s, local.fetch_s = nan, 0.0
            return type(args[0]) is input_lib.DistributedIterator and fetching(watch, args)

        def with_sync(after: After) -> After:
            def ended(watch: Watch, args: Args, batch: Any, start: float, end: float) -> None:
                after(watch, args, batch, start, end)
                self._take_sync(watch, is_host=False)
                if watch.tracker.cycle and local.fetch_s:
                    watch.tracker.cycle.work_in_fetch_s += end - start - local.fetch_s

            return ended

        def failed(watch: Watch, args: Args, error: Any, start: float, end: float) -> None:
            self._take_sync(watch, is_host=True)
            ran_out(watch, args, error, start, end)

        base = input_lib.DistributedIteratorBase
        for name, after in (("get_next", fetched), ("get_next_as_optional", optional)):
            patches.wrap(OwnedMultiDeviceIterator, name, timing)
            patches.wrap(base, name, functools.partial(marking.fetches, self._hub.faults))
            patches.wrap(
                base, name, observer(self._hub, with_sync(after), before=begins, failed=failed)
            )

    def install(self, patches: Patches) -> None:
        self._hook_iterators(patches)
        self._hook_eager_steps(patches)
        for name in ("all_reduce", "_all_gather"):
            patches.wrap(
                cross_device_utils.CollectiveReplicaLauncher,
                name,
                functools.partial(marking.collectives, self._hub.faults),
            )
        self._hook_eager_collectives(patches)

    def _hook_iterators(self, patches: Patches) -> None:
        hub = self._hub

        def noting_dataset(original: Function) -> Function:
            def wrapper(dataset: Any) -> Any:
                try:
                    iterator = original(dataset)
                except BaseException as error:
                    hide_frame(error)
                    raise
                own = getattr(dataset, "_datasets", [None])[0]
                iterator._dataset = getattr(dataset, "_original_dataset", own)
                return iterator

            return wrapper

        def is_eager(watch: Watch, args: Args) -> bool:
            return bool(tf.executing_eagerly())

        def created(watch: Watch, args: Args, iterator: Any, start: float, end: float) -> None:
            watch.tracker.iterator_created(start, end)
            closing.time(iterator, functools.partial(hub.faults.guard, "step timing", closed))

        def closed(start: float, end: float) -> None:
            watch = hub.watches.get(threading.get_ident())
            if watch and not watch.busy:
                watch.tracker.iterator_closed(start, end)

        for kind in (input_lib.DistributedDataset, input_lib.DistributedDatasetsFromFunction):
            patches.wrap(kind, "__iter__", noting_dataset)
            patches.wrap(kind, "__iter__", observer(hub, created, before=is_eager))

    def _hook_eager_collectives(self, patches: Patches) -> None:
        local = self._local

        def timing(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                start = perf_counter()
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    if tf.executing_eagerly() and self._hub.faults.guard(PROBE, this_worker):
                        before_s = local.sync_s if local.sync_s > 0 else 0.0
                        local.sync_s = before_s + perf_counter() - start

            return wrapper

        def begins(watch: Watch, args: Args) -> bool:
            local.sync_s = nan
            return bool(tf.executing_eagerly())

        def ended(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
            self._take_sync(watch, is_host=not watch.tracker.working)

        owner, name = cross_device_ops.CollectiveAllReduce, "_all_reduce_per_replica_values"
        patches.wrap(owner, name, timing)
        patches.wrap(owner, name, observer(self._hub, ended, before=begins))

    def _hook_eager_steps(self, patches: Patches) -> None:
        """Each replica runs on a thread of its own, which must not be taken for another loop."""
        hub, local = self._hub, self._local

        def inheriting(original: Function) -> Function:
            def wrapper(thread: Any, *args: Any, **kwargs: Any) -> None:
                original(thread, *args, **kwargs)
                thread._uplift_nb_replica = local.replica

            return wrapper

        def watched_apart(original: Function) -> Function:
            def wrapper(thread: Any) -> None:
                watch = hub.watches[threading.get_ident()] = Watch(hub)
                replica = getattr(thread, "_uplift_nb_replica", None)
                watch.tracker, watch.busy = replica or watch.tracker, replica is None
                try:
                    original(thread)
                finally:
                    hub.watches.pop(threading.get_ident(), None)

            return wrapper

        def begins(watch: Watch, args: Args) -> bool:
            if not tf.executing_eagerly():
                return False
            local.sync_s, local.replica = nan, _Replica(hub)
            return True

        def failed(watch: Watch, args: Args, error: Any, start: float, end: float) -> None:
            local.replica = None

        def ended(watch: Watch, args: Args, result: Any, start: float, end: float) -> None:
            replica, local.replica = local.replica, None
            tracker, function = watch.tracker, args[1]
            # The update itself may have been handed back to this thread, where it is not seen.
            level = UPDATE if replica and replica.level else FORWARD
            if level and tracker.cycle:
                tracker.tape_opened(start)
                hub.faults.guard("eager timing", eager_ops.sample, watch)
            tracker.called(id(getattr(function, "__code__", None)), level, start, end, None, start)
            if level:
                tracker.eager_work(level, end, end)
            self._take_sync(watch, is_host=not (level or tracker.working))
            log, cycle = tracker.log, tracker.cycle
            if log and cycle and level:
                if log.calls <= 1:
                    self.describe(log, cycle)
                if log.calls == subject.NOTED_STEP:
                    hub.faults.guard("noting the step", subject.note_eager_work, hub, watch)
                if watch.loop.is_unlocated:
                    watch.loop.locate(lambda: placement.site_of(()))

        replica_thread = mirrored_run._MirroredReplicaThread
        patches.wrap(replica_thread, "__init__", inheriting)
        patches.wrap(replica_thread, "run", watched_apart)
        patches.wrap(
            mirrored_run,
            "_call_for_each_replica",
            observer(hub, ended, before=begins, failed=failed),
        )
