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
from uplift_nb._frameworks.tensorflow.tfdata.light_fetches import (
    NO_FETCH,
    lighten_fetch,
    lighten_optional,
    lighten_unwrap,
)
from uplift_nb._recorder.events import Fetch, FirstUse, IteratorClosed, IteratorCreated, Unwrap
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

_NEXT, _NEXT_OPTIONAL = (OwnedIterator, "_next_internal"), (OwnedIterator, "get_next_as_optional")
_UNWRAP = (optional_ops._OptionalImpl, "get_value")


def if_eager(events: Events, args: Args, kwargs: Any) -> Args | None:
    return args if tf.executing_eagerly() else None


def _may_rest(events: Events, feed: Feed) -> bool:
    return not (events.is_learning or feed.is_distributed) and feed in events.tracker.feeds


class Fetches:
    def __init__(self, session: Session, feeds: Feeds) -> None:
        self.feeds = feeds
        self._session = session

    def install(self, patches: Patches) -> None:
        observe = partial(observer, self._session)
        fetching = partial(observe, before=self.find_feed, known=self.feeds.by_id)
        patches.wrap(*_NEXT, fetching(self.fetched, failed=self.ran_out))
        patches.wrap(*_NEXT_OPTIONAL, fetching(self.fetched_optional))
        patches.wrap(*_UNWRAP, observe(self._unwrapped))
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
            events.emit(Fetch(start, end, feed, feed.count_examples(batch, events.rest), fixed_s))
            if events.is_learning:
                is_needed = not events.fit and events.tracker.calls <= recorded_job.NOTED_STEP
                events.batch = batch if is_needed else None
            elif _may_rest(events, feed):
                events.rest.ask(_NEXT, lighten=partial(lighten_fetch, events, feed))

    def fetched_optional(
        self, events: Events, feed: Feed, given: Any, start: float, end: float, fixed_s: float = 0.0
    ) -> None:
        if context._context._thread_local_data.is_eager:
            given._uplift_fetch = feed, 0.0
            events.emit(Fetch(start, end, feed, nan, fixed_s))
            if events.fit and _may_rest(events, feed):
                events.rest.ask(_NEXT_OPTIONAL, lighten=partial(lighten_optional, events, feed))

    def ran_out(self, events: Events, feed: Feed, error: Any, start: float, end: float) -> None:
        events.emit(Fetch(start, end, feed, None))

    def _unwrapped(self, events: Events, args: Args, batch: Any, start: float, end: float) -> None:
        feed, began = args[0].__dict__.pop("_uplift_fetch", NO_FETCH)
        if feed:
            examples = feed.count_examples(batch, events.rest)
            events.emit(Fetch(began, start, feed, examples) if began else Unwrap(start, examples))
            if events.fit and _may_rest(events, feed):
                events.rest.ask(_UNWRAP, lighten=partial(lighten_unwrap, events, feed))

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
