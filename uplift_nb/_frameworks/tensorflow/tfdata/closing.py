"""Times how long TensorFlow takes to close an iterator.

Closing waits for tf.data's autotuning thread. That thread can miss its wake-up call and sleep on,
for up to as long as the iterator has lived, and at most a minute. It does so without us as well.

No Python code runs while this happens, but a dying object first calls back its weak references
and then drops its attributes in order. So a last attribute outlives TensorFlow's resource.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any


class _Stopwatch:
    _started: Sequence[float] = ()

    def __init__(self, iterator: Any, report: Callable[[float, float], object]) -> None:
        # This module's globals may be gone by then, if Python itself is ending.
        now, self._is_ending = perf_counter, sys.is_finalizing
        self._report = report
        self._started = started = list[float]()
        self._reference = weakref.ref(iterator, lambda _: started.append(now()))

    def __del__(self) -> None:
        if self._started and not self._is_ending():
            self._report(self._started[0], perf_counter())


def time_closing(iterator: Any, report: Callable[[float, float], object]) -> None:
    """`report` gets the start and the end, on the thread that drops the iterator."""
    iterator._uplift_nb_stopwatch = _Stopwatch(iterator, report)
