"""The hooks that stand in for those of `fetches.py` while one iterator feeds steady steps.

They run in every step, so each is one frame with no loose arguments.
"""

from threading import get_ident
from time import perf_counter
from typing import Any

from uplift_nb._core.source import hide_frame
from uplift_nb._frameworks.tensorflow.tfdata.feeds import Feed
from uplift_nb._recorder.events import Fetch
from uplift_nb._recorder.patching import Function
from uplift_nb._recorder.stream import Events

# An optional batch carries its feed, and the start of its fetch if that is yet to be reported.
NO_FETCH = (None, 0.0)


def lighten_fetch(events: Events, feed: Feed, hook: Any) -> Function:
    original, followed, thread = hook.__wrapped__, feed.iterator, get_ident()
    count_examples, rest = feed.count_examples, events.rest

    def wrapper(iterator: Any) -> Any:
        try:
            if iterator is not followed() or events.is_muted or get_ident() != thread:
                return hook(iterator)
            start = perf_counter()
            try:
                events.is_muted = True
                batch = original(iterator)
            except BaseException:
                ran_out = Fetch(start, perf_counter(), feed, None)
                feed.faults.guard("step timing", events.emit, ran_out)
                raise
            finally:
                events.is_muted = False
        except BaseException as error:
            hide_frame(error)
            raise
        end = perf_counter()
        try:
            events.emit(Fetch(start, end, feed, count_examples(batch, rest)))
        except Exception as fault:
            feed.faults.turn_off("step timing", fault)
        return batch

    return wrapper


def lighten_optional(events: Events, feed: Feed, hook: Any) -> Function:
    """For a `fit`. It opens each optional batch at once, which then reports the whole fetch."""
    original, followed = hook.__wrapped__, feed.iterator

    def wrapper(iterator: Any) -> Any:
        try:
            if iterator is not followed():
                return hook(iterator)
            start = perf_counter()
            try:
                events.is_muted = True
                optional = original(iterator)
            finally:
                events.is_muted = False
        except BaseException as error:
            hide_frame(error)
            raise
        optional._uplift_fetch = feed, start
        return optional

    return wrapper


def lighten_unwrap(events: Events, feed: Feed, hook: Any) -> Function:
    original, count_examples, rest = hook.__wrapped__, feed.count_examples, events.rest

    def wrapper(optional: Any, name: Any = None) -> Any:
        source, start = getattr(optional, "_uplift_fetch", NO_FETCH)
        try:
            if source is not feed or not start:
                return hook(optional, name)
            end = perf_counter()
            batch = original(optional, name)
        except BaseException as error:
            hide_frame(error)
            raise
        try:
            events.emit(Fetch(start, end, feed, count_examples(batch, rest)))
        except Exception as fault:
            feed.faults.turn_off("step timing", fault)
        return batch

    return wrapper
