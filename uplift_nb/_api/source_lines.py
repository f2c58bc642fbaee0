"""Reads the line of the user's code that a finding names."""

import linecache
import os
import re
import textwrap

from uplift_nb._core import source

LONGEST_LINE = 160
# Reports are shared, and a string or a comment may hold a password or a home folder.
_PRIVATE = re.compile(r"""("{3}|'{3}|["'])(?:\\.|(?!\1).)*(?:\1|$)|\s*#.*""")


def read_line(file: str, line: int) -> str:
    """`file` is that of a `Source`. Gives "" if the line cannot be read."""
    if (cell := re.fullmatch(r"cell (\d+)", file)) and (number_of := source.cell_number):
        file = next((name for name in list(linecache.cache) if number_of(name) == int(cell[1])), "")
    code = linecache.getline(os.path.expanduser(file), line).strip()
    code = _PRIVATE.sub(lambda found: f"{found[1]}…{found[1]}" if found[1] else "", code)
    return textwrap.shorten(code, LONGEST_LINE, placeholder=" …")
