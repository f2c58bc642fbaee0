"""Digs the user's function out of whatever wraps it."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from uplift_nb._core.source import Source, is_generated, is_user_file, module_of, source_of

_DEEPEST = 8
# Where TensorFlow's wrappers keep what they wrap.
_WRAPPED = ("_python_function", "_func", "_generator", "__wrapped__")


def user_code(target: Any, depth: int = 0) -> tuple[CodeType, str | None] | None:
    """The code, and the class's name if a callable object stands for it."""
    if target is None or depth > _DEEPEST or inspect.ismodule(target):
        return None
    if inspect.isgenerator(target):
        return (target.gi_code, None) if is_user_file(target.gi_code.co_filename) else None
    if isinstance(target, FunctionType):
        code = target.__code__
        if is_generated(code.co_filename) and (original := _before_autograph(target, depth)):
            return original
        if not is_user_file(code.co_filename):
            return _first([getattr(target, "__wrapped__", None), *_closure(target)], depth)
        if code.co_name == "<lambda>":
            # A lambda that hands over to one function is only its adapter.
            named = {found for value in _named_by(target) if (found := user_code(value, depth + 1))}
            if len(named) == 1:
                return named.pop()
        return user_code(getattr(target, "__wrapped__", None), depth + 1) or (code, None)
    if isinstance(target, functools.partial):
        return user_code(target.func, depth + 1)
    if inspect.ismethod(target):
        return user_code(target.__func__, depth + 1)
    kind = target if inspect.isclass(target) else type(target)
    for name in ("__getitem__", "call", "__call__", "__iter__"):
        method = getattr(getattr(kind, name, None), "__code__", None)
        if method and is_user_file(method.co_filename):
            return method, kind.__qualname__
    if module_of(kind).startswith("tensorflow") and kind is not target:
        return _first([inspect.getattr_static(target, name, None) for name in _WRAPPED], depth)
    return None


def user_source(target: Any) -> Source | None:
    found = user_code(target)
    return source_of(found[0], function=found[1]) if found else None


def callees(target: Any) -> list[CodeType]:
    """The user's functions that this one refers to by name."""
    function = getattr(target, "__func__", getattr(target, "func", target))
    if not isinstance(function, FunctionType):
        return []
    return [found[0] for value in _named_by(function) if (found := user_code(value))]


def library_name(target: Any) -> str | None:
    """A name for a function or layer that is not the user's own."""
    is_named = inspect.isroutine(target) or inspect.isclass(target)
    name = getattr(target, "__name__", None) if is_named else type(target).__name__
    return None if name == "<lambda>" else name and name.replace("DatasetV2", "Dataset")


def _before_autograph(function: FunctionType, depth: int) -> tuple[CodeType, str | None] | None:
    """AutoGraph rewrites a function with all that is defined inside it. Their names remain."""
    if function.__name__ == "<lambda>":
        named = {found for value in _named_by(function) if (found := user_code(value, depth + 1))}
        if len(named) == 1:
            return named.pop()
    path = function.__qualname__.partition(".tf__")[2].split(".<locals>.")
    homes = [
        home
        for home in _defined_in(function.__globals__)
        if home.co_name == path[0] and is_user_file(home.co_filename)
    ]
    codes = {code for home in homes for code in _nested(home) if code.co_name == path[-1]}
    return (codes.pop(), None) if len(codes) == 1 else None


def _defined_in(scope: dict[str, Any]) -> Iterator[CodeType]:
    """The code of a module's functions and methods, and of all functions inside those."""
    for value in list(scope.values()):
        is_class = issubclass(type(value), type) and value.__module__ == scope.get("__name__")
        for member in list(vars(value).values()) if is_class else [value]:
            function = inspect.getattr_static(member, "_python_function", member)
            if type(function) is FunctionType:
                yield from _nested(function.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _first(candidates: list[Any], depth: int) -> tuple[CodeType, str | None] | None:
    return next((found for value in candidates if (found := user_code(value, depth + 1))), None)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _named_by(function: FunctionType) -> Iterator[Any]:
    """The callables that a function refers to: globals, closures, and their methods."""
    names = set(function.__code__.co_names)
    for constant in function.__code__.co_consts:
        names.update(getattr(constant, "co_names", ()))
    scope = function.__globals__
    for value in (*(scope[name] for name in names if name in scope), *_closure(function)):
        attributes = [inspect.getattr_static(value, name, None) for name in names]
        methods = [attribute for attribute in attributes if isinstance(attribute, FunctionType)]
        if methods:
            yield from methods
        elif callable(value):
            yield value
