"""The live panel where no widget can be drawn: one output that is replaced again and again."""

from time import perf_counter
from typing import Any

from uplift_nb._views import html, text
from uplift_nb._views.view import Page

# A program that runs a notebook may write all of it to disk after each change.
INTERVAL_S = 2.0


class PlainPanel:
    def __init__(self) -> None:
        self.output: Any = None
        self._latest: dict[str, str] = {"text/plain": ""}
        self._due = 0.0

    def show(self, page: Page) -> None:
        if perf_counter() >= self._due:
            self._due = perf_counter() + INTERVAL_S
            body = html.headline(page) + html.timeline(page.measurements)
            self._latest = {"text/html": body, "text/plain": text.status(page)}
            if self.output:
                self.output.update(self._latest, raw=True)

    def bundle(self) -> dict[str, Any]:
        return self._latest

    def close(self) -> None:
        self.output = None
