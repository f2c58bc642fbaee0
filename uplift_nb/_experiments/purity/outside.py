"""Resolves what a function reads from outside itself, and keeps the list of its risks."""

import builtins
import functools
import inspect
from types import FunctionType, MethodType, ModuleType
from typing import Any

from uplift_nb._core.risks import CHANGING, RANDOM, STATE, UNKNOWN, Risk
from uplift_nb._core.source import is_users_class, is_users_code, is_users_module
from uplift_nb._experiments import facts
from uplift_nb._experiments.purity import libraries
from uplift_nb._experiments.purity.constants import Read, Where
from uplift_nb._experiments.purity.values import Frame, Value, of_object

_ABSENT = object()
TOO_MUCH, UNREADABLE = "more code than was followed", "an object that could not be looked into"
_VERBS = {
    RANDOM: "draws random numbers with `{}`",
    STATE: "keeps or changes something in `{}`",
    CHANGING: "reads `{}`, which can change",
    UNKNOWN: "uses `{}`, which cannot be followed",
}


def unwrap(function: Any) -> Any:
    """Without what a framework puts around a function of the user's."""
    for framework in facts.FRAMEWORKS:
        if (inner := framework.unwrap(function)) is not None:
            return unwrap(inner)
    return function


def name_of(function: Any) -> str:
    function = unwrap(function.func if isinstance(function, functools.partial) else function)
    return str(getattr(function, "__name__", type(function).__name__))


def describe(kind: str, what: str, function: str) -> str:
    if what in (TOO_MUCH, UNREADABLE):
        return f"`{function}` rests on {what}"
    return f"`{function}` {_VERBS[kind].format(what)}"


class Outside:
    def __init__(self, pure: list[Any]) -> None:
        """`pure` holds the functions that the user vouches for."""
        self.risks: list[Risk] = []
        self.reads: dict[tuple[str, int], Read] = {}
        self._pure = pure

    def is_vouched_for(self, function: Any) -> bool:
        return is_among(function, self._pure)

    def flag(self, kind: str, what: str, function: Any) -> None:
        self.risks.append(Risk(kind, describe(kind, what, name_of(function))))

    def variable(self, name: str, frame: Frame) -> Value:
        function = frame.function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        where: Where = "closure" if name in cells else "global"
        try:
            value = cells[name].cell_contents if name in cells else function.__globals__[name]
        except (KeyError, ValueError):
            return self.resolve(name, getattr(builtins, name, _ABSENT), frame)
        self.note(Read(name, value, where, function.__code__, function.__globals__))
        return self.resolve(name, value, frame)

    def attribute(self, owner: Any, name: str, frame: Frame) -> Value:
        """A property comes back as it is, for the caller to follow."""
        if isinstance(owner, ModuleType) and not is_users_module(owner):
            value = getattr(owner, name, _ABSENT)
            is_table = libraries.is_data(value) and not libraries.is_immutable(value)
            return self.resolve(f"{owner.__name__}.{name}", _ABSENT if is_table else value, frame)
        value = inspect.getattr_static(owner, name, _ABSENT)
        is_own = name in getattr(owner, "__dict__", ()) and not isinstance(owner, type)
        if isinstance(value, property) and not isinstance(owner, type):
            return of_object(value)
        if isinstance(value, staticmethod | classmethod | FunctionType) and not is_own:
            value = getattr(owner, name)
        elif type(value).__name__ in ("member_descriptor", "_tuplegetter"):
            value = getattr(owner, name, _ABSENT)
        code, scope = frame.function.__code__, frame.function.__globals__
        if isinstance(owner, ModuleType):
            self.note(Read(name, value, "global", code, vars(owner)))
        elif is_users(owner) and not callable(value):
            is_made = not libraries.is_record(owner)
            self.note(Read(name, value, "attribute", code, scope, is_made, owner))
        elif is_own:
            self.note(Read(name, value, "attribute", code, scope, owner=owner))
        return self.resolve(name, value, frame)

    def resolve(self, name: str, value: Any, frame: Frame) -> Value:
        value = unwrap(value)
        if is_users(value) or isinstance(value, ModuleType | functools.partial):
            return of_object(value)
        if libraries.is_data(value):
            return Value(shares=frozenset([] if libraries.is_immutable(value) else [name]))
        if self.is_vouched_for(value):
            return of_object(value)
        kind: str | None = UNKNOWN
        if isinstance(value, libraries.GENERATORS):
            kind = RANDOM
        elif "Variable" in type(value).__name__:
            kind = CHANGING
        elif callable(value) and isinstance(getattr(value, "__name__", None), str):
            kind = libraries.risk_of(value)
        if kind is None:
            return of_object(value)
        self.flag(kind, name, frame.function)
        return Value(is_data=False)  # all that follows from it is covered by that risk

    def note(self, read: Read) -> None:
        if not isinstance(read.value, ModuleType):
            self.reads[read.name, id(read.value)] = read


def is_among(function: Any, pure: list[Any]) -> bool:
    function = unwrap(function)
    if isinstance(function, functools.partial) and is_among(function.func, pure):
        return True
    forms = [function, getattr(function, "__func__", function)]
    return any(_is_one_of(unwrap(one), forms) for one in pure)


def _is_one_of(function: Any, forms: list[Any]) -> bool:
    """A bound method is another object each time that it is taken."""
    is_method = isinstance(function, MethodType) and isinstance(forms[0], MethodType)
    return any(function is form for form in forms) or (is_method and function == forms[0])


def is_users(value: Any) -> bool:
    function = value.__func__ if isinstance(value, MethodType) else value
    if isinstance(function, FunctionType):
        return is_users_code(function.__code__)
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    is_plain = libraries.is_immutable(value) and not hasattr(value, "_fields")
    return not is_plain and (any(map(is_users_class, kinds)) or libraries.is_record(value))
