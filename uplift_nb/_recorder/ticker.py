"""The one kind of background thread that uplift_nb starts."""

import contextvars
import threading
from collections.abc import Callable
from time import perf_counter

from uplift_nb._recorder.faults import Faults

# Long enough for a tick to end; short enough that a hung driver does not hold the user up.
STOP_TIMEOUT_S = 1.0


class Ticker:
    """Calls `tick` until stopped, then `ended`. `tick` returns the seconds to sleep, or None."""

    def __init__(
        self,
        name: str,
        tick: Callable[[], float | None],
        delay_s: float = 0.0,
        *,
        ended: Callable[[], None] | None = None,
        faults: Faults | None = None,
    ) -> None:
        self._stopped = threading.Event()

        def tick_on() -> None:
            pause_s: float | None = delay_s
            while pause_s is not None and not self._stopped.wait(pause_s):
                pause_s = tick()

        def run() -> None:
            for part in filter(None, (tick_on, ended)):
                try:
                    part()
                except Exception as fault:
                    (faults or Faults()).turn_off(f"the {name} thread", fault)

        # ipykernel keeps the running cell in context variables, which a new thread would lack.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(run,), name=f"uplift-{name}", daemon=True
        )
        self._thread.start()

    def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout_s)


def slowing(first_s: float, last_s: float, growth_s: float = 2.0) -> Callable[[], float]:
    """Intervals that grow by the first one's length in each `growth_s`.

    Threads sample quickly while a run is young, so that a short one has evidence too, and then
    slow down, so that a long one does not pay for it.
    """
    started = perf_counter()
    return lambda: min(last_s, first_s * (1 + (perf_counter() - started) / growth_s))
