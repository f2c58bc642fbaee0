"""Reports the batches that Python takes from tf.data's iterators."""

import threading
from functools import partial
from math import nan
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import optional_ops
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager import context

from uplift_nb._frameworks import recorded_job
from uplift_nb._frameworks.tensorflow.tfdata import closing
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed, Feeds
from uplift_nb._recorder.events import Fetch, FirstUse, IteratorClosed, IteratorCreated, Unwrap
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events


def if_eager(events: Events, args: Args, kwargs: Any) -> Args | None:
    return args if tf.executing_eagerly() else None


def _count_examples(events: Events, feed: Feed, batch: Any) -> float:
    """A batch of a new size may make the step compile, which every hook has to see."""
    examples = feed.examples_in(batch)
    if examples != feed.latest_examples and feed.shapes_vary:
        feed.latest_examples = examples
        events.rest.end()
    return examples


class Fetches:
    def __init__(self, session: Session, feeds: Feeds) -> None:
        self.feeds = feeds
        self._session = session

    def install(self, patches: Patches) -> None:
        observe = partial(observer, self._session)
        fetching = partial(observe, before=self.find_feed, known=self.feeds.by_id)
        patches.wrap(OwnedIterator, "_next_internal", fetching(self.fetched, failed=self.ran_out))
        patches.wrap(OwnedIterator, "get_next_as_optional", fetching(self.fetched_optional))
        patches.wrap(optional_ops._OptionalImpl, "get_value", observe(self._unwrapped))
        patches.wrap(OwnedIterator, "_create_iterator", observe(self._created, before=if_eager))

    def find_feed(self, events: Events, args: Args, kwargs: Any) -> Feed | None:
        if not tf.executing_eagerly():
            return None
        is_new = id(args[0]) not in self.feeds.by_id
        feed = self.feeds.of(args[0])
        if is_new:
            events.learn()
            events.emit(FirstUse(feed, in_graph=False))
        return feed

    def fetched(
        self, events: Events, feed: Feed, batch: Any, start: float, end: float, fixed_s: float = 0.0
    ) -> None:
        # This is `tf.executing_eagerly`, without its three calls.
        if context._context._thread_local_data.is_eager:
            events.emit(Fetch(start, end, feed, _count_examples(events, feed, batch), fixed_s))
            if events.is_learning:
                is_needed = not events.fit and events.tracker.calls <= recorded_job.NOTED_STEP
                events.batch = batch if is_needed else None

    def fetched_optional(
        self, events: Events, feed: Feed, given: Any, start: float, end: float, fixed_s: float = 0.0
    ) -> None:
        if context._context._thread_local_data.is_eager:
            given._uplift_feed = feed
            events.emit(Fetch(start, end, feed, nan, fixed_s))

    def ran_out(self, events: Events, feed: Feed, error: Any, start: float, end: float) -> None:
        events.emit(Fetch(start, end, feed, None))

    def _unwrapped(self, events: Events, args: Args, batch: Any, start: float, end: float) -> None:
        if feed := args[0].__dict__.pop("_uplift_feed", None):
            events.emit(Unwrap(start, _count_examples(events, feed, batch)))

    def _created(self, events: Events, args: Args, result: Any, start: float, end: float) -> None:
        self.created(events, args, args[0], start, end)

    def created(self, events: Events, args: Args, iterator: Any, start: float, end: float) -> None:
        events.emit(IteratorCreated(start, end))
        closing.time_closing(
            iterator, partial(self._session.faults.guard, "step timing", self._closed)
        )

    def _closed(self, start: float, end: float) -> None:
        events = self._session.threads.get(threading.get_ident())
        if events and events.run and not events.is_muted:
            events.emit(IteratorClosed(start, end))
