"""Makes sure that an interrupt is not lost, as one is that lands in a finalizer."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self) -> None:
        self._has_come = False

    @contextmanager
    def noted(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._has_come = True
            raise KeyboardInterrupt

        self._has_come = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def check(self) -> None:
        if self._has_come:
            raise KeyboardInterrupt
