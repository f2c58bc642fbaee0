"""Gives the cell number behind the file name that IPython made up for a cell's code."""

import linecache
import re
from typing import Any


def cell_number(shell: Any, filename: str) -> int | None:
    known = getattr(shell.compile, "_filename_map", {})
    if filename in known:
        return int(known[filename])
    if named := re.match(r"<ipython-input-(\d+)-", filename):
        return int(named[1])
    if "ipykernel_" not in filename:
        return None
    # Older versions keep no map, but the cell's text is both in the line cache and in `In`.
    code = "".join(linecache.getlines(filename)).strip()
    history = shell.history_manager.input_hist_parsed
    return next((n for n in range(len(history) - 1, 0, -1) if history[n].strip() == code), None)
