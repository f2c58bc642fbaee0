"""Finds where a name occurs in the user's source, with one pass over each file for all names."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from uplift_nb._experiments.purity import syntax

# Training waits for an analysis, which searches no more than this many characters then.
MOST_WHILE_TRAINING = 200_000
_ANY_NAME = "*"

Path = tuple[ast.AST, ...]  # from the module down to a node
_searched: ContextVar[set[str] | None] = ContextVar("searched", default=None)  # if that is limited


class TooMuchCode(Exception):
    """The analysis gives up."""


@contextmanager
def limited() -> Iterator[None]:
    token = _searched.set(set())
    try:
        yield
    finally:
        _searched.reset(token)


def may_mention(text: str, name: str) -> bool:
    """A quick look, before the text is parsed. Raises `TooMuchCode` beyond a limit."""
    if name not in text or not ("setattr" in text or _has_word(text, name)):
        return False
    if (searched := _searched.get()) is not None:
        searched.add(text)
        if sum(map(len, searched)) > MOST_WHILE_TRAINING:
            raise TooMuchCode
    return True


def find_paths(text: str, name: str) -> list[Path]:
    """To each node that has this name, spells it in a string, or may set any attribute."""
    index = _build_index(text)
    return [*index.get(name, ()), *index.get(_ANY_NAME, ())]


def _has_word(text: str, name: str) -> bool:
    return re.search(rf"\b{re.escape(name)}\b", text) is not None


@functools.lru_cache(maxsize=1024)
def _build_index(text: str) -> dict[str, list[Path]]:
    index = defaultdict[str, list[Path]](list)
    paths: list[Path] = [(syntax.parse(text),)]
    while paths:
        path = paths.pop()
        for name in _names_of(path[-1]):
            index[name].append(path)
        paths += ((*path, child) for child in ast.iter_child_nodes(path[-1]))
    return dict(index)


def _names_of(node: ast.AST) -> set[str]:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return {name}
        case ast.arg(arg=name) | ast.keyword(arg=str(name)):
            return {name}
        case ast.Constant(value=value):
            return set(str(value).replace("=", " ").split()) - {_ANY_NAME}
        case ast.Call(func=ast.Name(id="setattr") | ast.Attribute(attr="setattr")):
            return {_ANY_NAME}
    return set()
