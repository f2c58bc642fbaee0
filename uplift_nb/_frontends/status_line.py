"""The provisional verdict on the last row of a terminal."""

import os
from typing import TextIO

from uplift_nb._views import text
from uplift_nb._views.view import Page

_SAVE, _RESTORE, _CLEAR_LINE = "\x1b7", "\x1b8", "\x1b[2K"
# Scrolls by one row if the cursor is on the last, and otherwise leaves it where it is.
_MAKE_ROOM = "\x1bD\x1b[A"


def open_status(stream: TextIO) -> "StatusLine | None":
    """None where the stream is a file or a pipe, which should get the report alone."""
    is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
    return StatusLine(stream.fileno()) if is_terminal else None


class StatusLine:
    """Lets only the rows above scroll, so that the script's output and progress bars stay whole."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._rows = 0  # of the terminal, when its last row was set aside

    def show(self, page: Page) -> None:
        line = text.status(page)
        size = os.get_terminal_size(self._descriptor)
        columns, rows = size.columns or 80, size.lines or 24
        reserve = "" if rows == self._rows else f"{_MAKE_ROOM}{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}"
        self._rows = rows
        self._write(f"{reserve}{_SAVE}\x1b[{rows};1H{_CLEAR_LINE}{line[: columns - 1]}{_RESTORE}")

    def close(self) -> None:
        if self._rows:
            self._write(f"{_SAVE}\x1b[r\x1b[{self._rows};1H{_CLEAR_LINE}{_RESTORE}")

    def _write(self, frame: str) -> None:
        os.write(self._descriptor, frame.encode())  # in one piece, between the script's own writes
