"""Makes sure that no iterator of ours works on in the background."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from uplift_nb._recorder.patching import Function, Patches


@contextmanager
def closed_afterwards(*, quietly: bool = False) -> Iterator[list[Any]]:
    """Closes the iterators that this thread makes inside it, whoever still refers to them.

    `quietly` hides TensorFlow's warning about a cache that was not filled, which would be ours.
    """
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
        with _no_log() if quietly else ExitStack():
            for iterator in made:
                if has_failed:
                    _empty(iterator)
                iterator._iterator_resource = None


def _empty(iterator: Any) -> None:
    """A traceback may hold the iterator's resource, so dropping it would not stop its threads."""
    with suppress(Exception):
        nothing = iterator._dataset.take(0)._variant_tensor
        tf.raw_ops.MakeIterator(dataset=nothing, iterator=iterator._iterator_resource)


@contextmanager
def _no_log() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere:
        stderr = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
