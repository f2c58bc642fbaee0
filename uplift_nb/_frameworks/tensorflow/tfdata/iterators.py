"""Makes sure that no iterator of ours works on in the background."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from uplift_nb._recorder.patching import Function, Patches


@contextmanager
def closed_afterwards() -> Iterator[list[Any]]:
    """Closes the iterators that this thread makes inside it, whoever still refers to them."""
    made: list[Any] = []
    thread = threading.get_ident()

    def noting(create: Function) -> Function:
        def wrapper(iterator: Any, dataset: Any) -> None:
            create(iterator, dataset)
            if threading.get_ident() == thread and tf.executing_eagerly():
                made.append(iterator)

        return wrapper

    has_failed = True
    try:
        with Patches() as patches:
            patches.wrap(OwnedIterator, "_create_iterator", noting)
            yield made
        has_failed = False
    finally:
        for iterator in made:
            if has_failed:
                _empty(iterator)
            iterator._iterator_resource = None


def _empty(iterator: Any) -> None:
    """A traceback may hold the iterator's resource, so dropping it would not stop its threads."""
    with suppress(Exception):
        nothing = iterator._dataset.take(0)._variant_tensor
        tf.raw_ops.MakeIterator(dataset=nothing, iterator=iterator._iterator_resource)
