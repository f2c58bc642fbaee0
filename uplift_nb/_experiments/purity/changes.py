"""Tells whether the user's program changes a value once its dataset has been set up.

This asks less than `constants` does. A list may be built, sorted and handed to a dataset: it
counts as changed only if a loop, or a function that a loop could call, assigns it or writes to it.
"""

import ast
import re
import sys
from collections.abc import Iterator
from typing import Any, Literal

from uplift_nb._experiments.purity import libraries, syntax
from uplift_nb._experiments.purity.constants import Mention, Read, mentions_of

_MAKING = ("__init__", "__post_init__")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_WRITING = libraries.CHANGING_IN_PLACE | {"shuffle"}


def when_changed(
    read: Read, analysed: dict[str, list[range]]
) -> Literal["in training", "between runs"] | None:
    """`analysed` has the lines, by file, whose stores are accounted for already."""

    def select(mentions: Iterator[tuple[str, Mention]]) -> list[Mention]:
        return [m for f, m in mentions if not any(m.line in r for r in analysed.get(f, ()))]

    mentions = [m for m in select(mentions_of(read)) if not _is_of_weights(m)]
    rebinds = [m for m in mentions if m.how == "rebind" and _may_be_of(read, m)]
    changes = list(rebinds)
    # Of any other object, each attribute that is read is judged by itself.
    if isinstance(read.value, dict | list | set) or hasattr(type(read.value), "shape"):
        for name in _aliases(read):
            mentions += select(mentions_of(read._replace(name=name), in_any_scope=True))
        changes += filter(_writes, mentions)
    if not all(_is_setup(read, mention) for mention in changes):
        return "in training"
    definitions = {m.statement for m in mentions if m.where == "global" and m.how == "define"}
    is_reset = any(_innermost(mention, ast.FunctionDef) is None for mention in rebinds)
    return "between runs" if is_reset or (read.where == "global" and len(definitions) > 1) else None


def _is_of_weights(mention: Mention) -> bool:
    """As in `layer.weight.data.normal_()`. Many datasets call their examples `data` too."""
    return bool(re.search(r"\b(weight|bias|grad|p|param\w*)\.data$", ast.unparse(mention.path[-1])))


def _innermost(mention: Mention, kind: Any) -> Any:
    return next((node for node in reversed(mention.path) if isinstance(node, kind)), None)


def _classes(read: Read) -> set[str]:
    return {kind.__name__ for kind in type(read.owner).__mro__}


def _may_be_of(read: Read, mention: Mention) -> bool:
    """Another class may have an attribute of that name, and `setattr` mostly fills in options."""
    node, holder = mention.path[-1], _innermost(mention, ast.ClassDef)
    is_open = isinstance(node, ast.Call) and not isinstance(node.args[1], ast.Constant)
    return not (is_open or mention.where == "own attribute") or (
        holder is not None and holder.name in _classes(read)
    )


def _is_setup(read: Read, mention: Mention) -> bool:
    function = _innermost(mention, syntax.SCOPES)
    name = getattr(function, "name", "")
    if name in _MAKING:
        return True
    if mention.where == "own attribute":  # in a method, which only `__init__` may call
        calls = [m for _, m in mentions_of(read._replace(name=name))] if name else []
        callers = {getattr(_innermost(call, syntax.SCOPES), "name", "") for call in calls}
        return bool(callers) and callers.issubset(_MAKING)
    if isinstance(_innermost(mention, (*_LOOPS, *syntax.SCOPES)), _LOOPS):
        return False
    is_local = mention.where == "closure" and mention.scope[0] == getattr(function, "lineno", 0)
    return function is None or (is_local and not _is_parameter(mention, function))


def _is_parameter(mention: Mention, function: Any) -> bool:
    name = getattr(mention.path[-1], "id", None)
    return any(getattr(node, "arg", None) == name for node in ast.walk(function.args))


def _aliases(read: Read) -> set[str]:
    """The globals that hold the same memory, and the names that its owner may be made from."""
    scopes = read.scope, vars(sys.modules["__main__"])
    memory = _base_of(read.value)
    names = {k for scope in scopes for k, v in list(scope.items()) if _base_of(v) is memory}
    for kind in _classes(read) - {"object", "NoneType"}:
        for _, mention in mentions_of(read._replace(name=kind), in_any_scope=True):
            if getattr(call := mention.path[-2], "func", None) is mention.path[-1]:
                given = [*call.args, *(word.value for word in call.keywords)]  # type: ignore[attr-defined]
                names.update(getattr(each, "id", getattr(each, "attr", "")) for each in given)
    return {name for name in names if name and name[0] != "_"}


def _base_of(value: Any) -> Any:
    base = value.base if type(value).__name__ == "ndarray" else None
    return value if base is None else _base_of(base)


def _writes(mention: Mention) -> bool:
    """Whether it stores into the value, or hands it to a function that may."""
    *parents, node = mention.path
    while isinstance(parents[-1], ast.Subscript) and parents[-1].value is node:
        node = parents.pop()
        if not isinstance(node.ctx, ast.Load):  # type: ignore[attr-defined]
            return True
    parent = parents[-1]
    if isinstance(parent, ast.Attribute):
        return _is_writing(parent.attr)
    if isinstance(parent, ast.Call) and node is mention.path[-1] and node in parent.args:
        called = ast.unparse(parent.func).rpartition(".")[2]
        definitions = (n for n in ast.walk(parents[0]) if isinstance(n, ast.FunctionDef))
        is_first = node is parent.args[0] and called not in ("append", "extend", "update", "add")
        return (is_first and _is_writing(called)) or any(n.name == called for n in definitions)
    is_output = isinstance(parent, ast.keyword) and parent.arg in libraries.OUTPUT_KEYWORDS
    return is_output or (isinstance(parent, ast.AugAssign) and parent.target is node)


def _is_writing(name: str) -> bool:
    return name in _WRITING or (name.endswith("_") and not name.endswith("__"))
