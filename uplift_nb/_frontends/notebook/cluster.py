"""`%uplift cluster`: the workers that a Prometheus server knows, live."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from time import monotonic, sleep, strftime
from typing import Any

from IPython.display import display

from uplift_nb._api import front_end
from uplift_nb._core.errors import UpliftError
from uplift_nb._frontends.notebook.cluster_frame import Frame, frame
from uplift_nb._monitoring import promql
from uplift_nb._monitoring.prometheus import Prometheus
from uplift_nb._monitoring.prometheus_nodes import read_nodes
from uplift_nb._monitoring.prometheus_workers import read_workers

INTERVAL_S = 2.0
# A server that takes long over a frame is left alone for this many times as long.
REST_FACTOR, LONGEST_REST_S = 4, 30.0


def watch(address: str, labels: Sequence[str], seconds: float | None) -> None:
    """A server that fails at once is an error. One that fails later is asked again."""
    if seconds is not None and not 0 <= seconds < inf:
        raise UpliftError(f"--seconds takes a number from 0 up, not {seconds:g}.")
    server, matchers = Prometheus(address), promql.matchers(labels)
    if seconds is None:
        # Where a program runs the notebook, nobody is there to interrupt.
        seconds = 0 if front_end.in_notebook() and not front_end.can_click() else inf
    screen = _Output() if front_end.in_notebook() else _Terminal()
    end, shown, read_at = monotonic() + seconds, None, ""
    try:
        with suppress(KeyboardInterrupt):
            while True:
                began = monotonic()
                try:
                    shown, read_at = read(server, matchers), strftime("%H:%M:%S")
                except UpliftError as error:
                    if shown is None:
                        raise
                    shown = replace(shown, trouble=f"{error} These figures are from {read_at}.")
                screen.show(shown, f"live, {read_at}")
                now = monotonic()
                rest_s = min(max(INTERVAL_S, REST_FACTOR * (now - began)), LONGEST_REST_S)
                sleep(max(min(rest_s, end - now), 0))
                if now + rest_s > end:
                    break
    finally:
        if shown:
            screen.leave(shown, f"as of {read_at}")


def read(server: Prometheus, matchers: str) -> Frame:
    workers = read_workers(server, matchers)
    try:
        nodes = read_nodes(server, workers) if workers else []
    except UpliftError as error:
        return frame(workers, None, server.address, matchers, (f"No figures of nodes: {error}",))
    return frame(workers, nodes, server.address, matchers)


class _Output:
    """One output that is replaced again and again. The last frame is saved with the notebook."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, shown: Frame, badge: str) -> None:
        bundle = {"text/html": shown.html(badge), "text/plain": shown.text(badge)}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)

    leave = show


class _Terminal:
    """Prints the first frame, each one whose verdict is new, and the last."""

    def __init__(self) -> None:
        self._printed: Frame | None = None

    def show(self, shown: Frame, badge: str) -> None:
        if not self._printed or self._printed.gist != shown.gist:
            self._print(shown, badge)

    def leave(self, shown: Frame, badge: str) -> None:
        if shown != self._printed:
            self._print(shown, badge)

    def _print(self, shown: Frame, badge: str) -> None:
        print(("\n" if self._printed else "") + shown.text(badge), flush=True)
        self._printed = shown
