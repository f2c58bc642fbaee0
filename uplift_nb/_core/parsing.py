"""Parses and compiles the user's source again, unnoticed by the program that is running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

RETRIES = 3
_FILE = "<uplift_nb>"


def parse(source: str) -> ast.Module:
    """Python 3.11 and early 3.12 count the depth of all threads' parsers in one place.

    A parse fails if a finaliser interrupts it, and another thread parses meanwhile.
    """
    with _ignore_warnings(_FILE):
        for _ in range(RETRIES):
            with suppress(SystemError):
                return ast.parse(source, _FILE)
        return ast.parse(source, _FILE)


def parse_or_skip(text: str) -> ast.Module:
    """Empty for what is no Python, such as a cell with magics, or a file that is being edited."""
    with suppress(SyntaxError, ValueError, RecursionError):
        return parse(text)
    return ast.Module([], [])


def compile_quietly(source: str | ast.Module, filename: str = _FILE) -> CodeType:
    """A cell may await at its top level."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with _ignore_warnings(filename):
        code: CodeType = compile(source, filename, "exec", flags, dont_inherit=True)
    return code


@contextmanager
def _ignore_warnings(filename: str) -> Iterator[None]:
    """The user has seen those about their own code, such as an invalid escape sequence.

    `catch_warnings` would undo a filter that another thread sets meanwhile, and make Python repeat
    every warning that it shows only once.
    """
    filters: Any = warnings.filters
    own = "ignore", None, Warning, re.compile(re.escape(filename.removesuffix(".py"))), 0
    filters.insert(0, own)
    try:
        yield
    finally:
        with suppress(ValueError):  # the user has reset the filters
            filters.remove(own)
