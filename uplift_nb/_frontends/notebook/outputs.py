"""The kit's place among a cell's outputs."""

from typing import Any

from IPython.display import DisplayHandle

from uplift_nb._views import html, text
from uplift_nb._views.view import Page

Bundle = dict[str, Any]
# An output cannot be removed, only emptied.
BLANK: Bundle = {"text/plain": ""}


def bundle(page: Page) -> Bundle:
    return {"text/html": html.page(page), "text/plain": text.page(page)}


class Output:
    """One that can be changed, from any thread and after its cell has ended."""

    def __init__(self, content: Bundle) -> None:
        self.content = content
        self._handle = DisplayHandle()

    def display(self) -> None:
        self._handle.display(self.content, raw=True)

    def update(self, content: Bundle) -> None:
        if content != self.content:
            self.content = content
            self._handle.update(content, raw=True)
