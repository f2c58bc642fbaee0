"""Makes sure that an interrupt is not lost, as one is that lands in a finalizer."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    def __init__(self) -> None:
        self._has_come = False

    @contextmanager
    def noted(self) -> Iterator[None]:
        """A lost interrupt is raised again by `check`, or at the end of the block."""
        self._has_come = False
        before = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(before):
            yield
            return

        def note(number: int, frame: FrameType | None) -> None:
            try:
                before(number, frame)
            except KeyboardInterrupt:
                self._has_come = True
                raise

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
        self.check()

    def check(self) -> None:
        if self._has_come:
            raise KeyboardInterrupt
