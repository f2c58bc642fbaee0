"""Reports the batches that are taken from a DataLoader, whichever framework trains on them.

Starting and stopping its workers counts as a wait for the next pass's first batch.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf, nan
from time import perf_counter
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    dataloader,
)
from torch.utils.data._utils import worker as torch_worker

from uplift_nb._core.source import Stack, hide_frame, innermost, user_stack
from uplift_nb._experiments.parts import count_bytes, count_examples
from uplift_nb._frameworks.torch import worker
from uplift_nb._frameworks.torch.experiments.sites import note_site
from uplift_nb._frameworks.torch.loader_stages import LoaderFeed, origins
from uplift_nb._frameworks.torch.steps import Steps
from uplift_nb._frameworks.torch.trainers import find_trainer
from uplift_nb._recorder.events import Fetch, IteratorCreated
from uplift_nb._recorder.loader import feed_serials
from uplift_nb._recorder.patching import Args, Function, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# After a fetch this long, the next has its parts timed and its stack sampled.
SLOW_FETCH_S = 1e-3
# A loader whose first batch comes sooner will get no advice, so its code is not read.
WORTH_JUDGING_S = 3e-3
# Workers that start anew for each epoch would pay for tracing in each.
TRACED_EPOCHS = 2
_SIZED_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


class Loaders:
    def __init__(self, session: Session, steps: Steps) -> None:
        self._session = session
        self._steps = steps
        self._feeds: dict[int, LoaderFeed] = {}  # by the id of the iterator
        self._quick: dict[int, LoaderFeed] = {}  # those whose next fetch needs no preparation
        self._closing_s = 0.0  # that the latest pass took to stop its workers
        self._priming_s = 0.0  # that the newest pass took to give its workers their first indices
        self._fetched_at = 0.0
        self._ran_out_site: Stack = ()

    def install(self, patches: Patches) -> None:
        observe = partial(observer, self._session)
        made = observe(self._made, is_inner=True, probe="stage origins")
        patches.wrap(DataLoader, "__init__", made)
        patches.wrap(
            DataLoader, "__iter__", observe(self._began, before=self._begins, failed=_restore_loop)
        )
        fetching = observe(
            self._fetched, before=self._prepare, failed=self._ran_out, known=self._quick
        )
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", partial(self._lighten, fetching))
        stopped = observe(self._stopped, is_inner=True)
        patches.wrap(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", stopped)
        primed = observe(self._primed, is_inner=True, probe="stage timing")
        patches.wrap(dataloader._MultiProcessingDataLoaderIter, "_reset", primed)

    def _lighten(self, observe: Callable[[Function], Function], original: Function) -> Function:
        """The fetch of a steady loop does no more than it must."""
        observed, steps, faults = observe(original), self._steps, self._session.faults

        def wrapper(iterator: Any) -> Any:
            step: Any = steps.resting
            try:
                if not step:
                    return observed(iterator)
                if id(iterator) != steps.resting_on or step.is_fed:
                    faults.guard("step timing", steps.wake)
                    return observed(iterator)
                events, feed, start = step.events, step.feed, perf_counter()
                try:
                    events.is_muted = True
                    batch = original(iterator)
                except BaseException as error:
                    faults.guard("step timing", steps.wake)
                    faults.guard(
                        "step timing", self._ran_out, events, feed, error, start, perf_counter()
                    )
                    raise
                finally:
                    events.is_muted = False
            except BaseException as error:
                hide_frame(error)
                raise
            end = perf_counter()
            try:
                feed.batches += 1
                feed.wall_s += end - start
                is_full = feed.batches <= feed.full_batches
                examples = feed.batch_size if is_full else count_examples(batch) or nan
                events.emit(Fetch(start, end, feed, examples))
                step.idle_since, step.is_fed = end, True
            except Exception as fault:
                faults.turn_off("step timing", fault)
            return batch

        return wrapper

    def _made(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        origins[args[0]] = replace(innermost(user_stack()), function=find_trainer())
        note_site(args[0])

    def _begins(self, events: Events, args: Args, kwargs: Any) -> Args:
        self._steps.wake()  # the new iterator may have the id of the last
        loop = torch_worker._worker_loop
        # A loop that another library has put there is left alone.
        if args[0].num_workers and loop.__module__ == torch_worker.__name__:
            timed = partial(worker.run_timed, events.tracker.epoch < TRACED_EPOCHS)
            worker.forked_loop, torch_worker._worker_loop = loop, timed
        return args

    def _began(self, events: Events, args: Args, iterator: Any, start: float, end: float) -> None:
        _restore_loop()
        if events.fit and events.fit.log.facts.loader is None:
            return  # Keras has wrapped a pipeline that reports its own fetches
        key = id(iterator)
        feed = LoaderFeed(args[0], key, start, end - start)
        feed.priming_s, self._priming_s = self._priming_s, 0.0
        if feed.batch_size > 0 and type(args[0].sampler) in _SIZED_SAMPLERS:
            feed.full_batches = len(args[0].sampler) // feed.batch_size
        if key in self._feeds:  # persistent workers keep their iterator
            self._forget(key)
        else:
            weakref.finalize(iterator, self._forget, key).atexit = False
        self._feeds[key] = feed
        for process in getattr(iterator, "_workers", ()):
            worker.inboxes[process.pid] = feed.inbox

    def _primed(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        self._priming_s = end - start

    def _stopped(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        self._closing_s = max(self._closing_s, end - start)  # a second call does nothing

    def _forget(self, key: int) -> None:
        self._quick.pop(key, None)
        if feed := self._feeds.pop(key, None):
            feed.is_over = True

    def _prepare(self, events: Events, args: Args, kwargs: Any) -> LoaderFeed | None:
        feed = self._feeds.get(id(args[0]))
        if feed and feed.loads_here:
            feed.begin_inspection(args[0])
        return feed

    def _fetched(
        self, events: Events, feed: LoaderFeed, batch: Any, start: float, end: float
    ) -> None:
        seconds = end - start
        feed.batches += 1
        feed.wall_s += seconds
        step = self._steps.threads[events]
        if step.is_forward_open:
            step.pause_forward(feed, start)
        if feed.cpu_began is not None or seconds > SLOW_FETCH_S or feed.serial < 0:
            start = self._inspect(events, feed, batch, start, end)
        examples = (
            feed.batch_size if feed.batches <= feed.full_batches else count_examples(batch) or nan
        )
        events.emit(Fetch(start, end, feed, examples))
        self._fetched_at = end
        step.take_batch(feed, end)

    def _inspect(
        self, events: Events, feed: LoaderFeed, batch: Any, start: float, end: float
    ) -> float:
        """For a first or a slow fetch. Gives the time at which the wait for it began."""
        feed.end_inspection(end - start)
        feed.is_slow = feed.loads_here and end - start > SLOW_FETCH_S
        if feed.is_slow:
            self._quick.pop(feed.key, None)
        else:
            self._quick[feed.key] = feed
        if feed.serial >= 0:
            return start
        # `except StopIteration:` takes up the loop of the pass that ran out, from another line.
        is_restart = sys.exc_info()[0] is StopIteration and self._ran_out_site
        feed.serial = next(feed_serials)
        feed.site = self._ran_out_site if is_restart else user_stack()
        feed.batch_bytes = count_bytes(batch) or nan
        if end - start + feed.start_s > WORTH_JUDGING_S:
            self._session.faults.guard("pipeline analysis", feed.judge_risks)
        if feed.batch_size > 0 and (count_examples(batch) or inf) > feed.batch_size:
            feed.full_batches = inf  # its first dimension is something else, such as time
        if feed.began > self._fetched_at:  # else other steps have come between
            start -= feed.start_s + self._closing_s * feed.has_workers
        self._closing_s = 0.0
        self._steps.threads[events].batches = 0
        events.learn()
        events.emit(IteratorCreated(start, start))
        return start

    def _ran_out(
        self, events: Events, feed: LoaderFeed, error: Any, start: float, end: float
    ) -> None:
        feed.end_inspection(None)
        if isinstance(error, StopIteration):
            self._ran_out_site = feed.site
            self._steps.threads[events].run_out(feed, start, end)


def _restore_loop(*_: Any) -> None:
    if getattr(torch_worker._worker_loop, "func", None) is worker.run_timed:
        torch_worker._worker_loop = worker.forked_loop
