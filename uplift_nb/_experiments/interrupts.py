"""Holds an interrupt back until the next step or turn, where raising it does no harm.

Python raises one wherever the main thread happens to be. A finalizer drops it there. A framework's
C code, while it calls back for a dataset's shapes, may drop it too, or crash the process. And
IPython cannot show the traceback of one that lands on an instruction without a line number.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from types import FrameType

from uplift_nb._recorder.ticker import Ticker

# Code that reaches no `check` for this long, such as a step that hangs, is interrupted where it is.
PATIENCE_S = 1.0


class _Hold:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.came_at: float | None = None
        self.was_raised = False
        self._handler = handler

    def handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except KeyboardInterrupt:
            if self.came_at is not None:
                self.was_raised = True
                raise
            self.came_at = perf_counter()

    def insist(self) -> float | None:
        if self.came_at is None or perf_counter() - self.came_at < PATIENCE_S:
            return PATIENCE_S / 4
        if not self.was_raised:
            _interrupt_main_thread()
        return None


_holds: list[_Hold] = []  # one at most, as a process has one handler


@contextmanager
def deferred() -> Iterator[None]:
    """An interrupt is raised by `check`, or at the block's end, in place of any error.

    A second one is raised at once. Blocks may nest.
    """
    handler = signal.getsignal(signal.SIGINT)
    is_outermost = _is_main_thread() and not _holds
    with ExitStack() as stack:  # the last look comes after the handler is back, so none is missed
        if is_outermost:
            stack.callback(_holds.clear)
        stack.push(lambda _, error, __: _raise_instead_of(error))
        if is_outermost and callable(handler):
            _holds.append(hold := _Hold(handler))
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, hold.handle)
            stack.callback(Ticker("interrupts", hold.insist).stop)
        yield


@contextmanager
def blocked() -> Iterator[None]:
    """Even a second interrupt waits for the block: half a model would be worse than none."""
    if not _is_main_thread():
        yield
        return
    received: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if received:
        signal.raise_signal(signal.SIGINT)


def check() -> None:
    if _holds and _holds[0].came_at is not None and _is_main_thread():
        _holds[0].was_raised = True
        raise KeyboardInterrupt


def _raise_instead_of(error: BaseException | None) -> None:
    if not isinstance(error, KeyboardInterrupt):
        check()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:  # on Windows, where this wakes the main thread from any other
        signal.raise_signal(signal.SIGINT)
