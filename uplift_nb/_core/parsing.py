"""Parses Python source beside other threads that do the same."""

import ast
from contextlib import suppress

RETRIES = 3


def parse(source: str) -> ast.Module:
    """Python 3.11 and early 3.12 count the depth of all threads' parsers in one place.

    A parse fails if a finaliser interrupts it, and another thread parses meanwhile.
    """
    for _ in range(RETRIES):
        with suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)
