"""A bar that shows how much of an experiment's budget is left."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from uplift_nb._api import front_end
from uplift_nb._experiments.arms import Budget
from uplift_nb._views import html, text

INTERVAL_S = 0.25
_BAR = 20

# Is told the part of the budget that is used, and what is going on.
Show = Callable[[float, str], None]


class Progress:
    """It is drawn between turns, so that it takes nothing from one."""

    def __init__(self, title: str, budget: Budget, show: Show | None = None) -> None:
        """`show` takes the place of the bar."""
        self._show = show
        self._title = title
        self._budget = budget
        self._due = 0.0
        self._in_notebook = front_end.in_notebook()
        self._in_terminal = not self._in_notebook and bool(sys.stderr and sys.stderr.isatty())
        self._output: Any = None

    def show(self, activity: str) -> None:
        if perf_counter() < self._due:
            return
        self._due = perf_counter() + INTERVAL_S
        left_s = self._budget.left_s
        done = 1 - left_s / self._budget.seconds
        label = f"{self._title}: at most {left_s:.0f} s left; {activity}"
        if self._show:
            self._show(done, label)
        elif self._in_notebook:
            self._display({"text/html": html.progress(done, label), "text/plain": label})
        elif self._in_terminal:
            bar = ("#" * round(done * _BAR)).ljust(_BAR, ".")
            print(
                f"\r\x1b[2K[{bar}] {text.printable(label)}"[:84],
                end="",
                file=sys.stderr,
                flush=True,
            )

    def close(self) -> None:
        if self._output:
            self._display({"text/plain": ""})
        elif self._in_terminal:
            print("\r\x1b[2K", end="", file=sys.stderr, flush=True)

    def _display(self, bundle: dict[str, str]) -> None:
        from IPython.display import display

        if self._output:
            self._output.update(bundle, raw=True)
        else:
            self._output = display(bundle, raw=True, display_id=True)
