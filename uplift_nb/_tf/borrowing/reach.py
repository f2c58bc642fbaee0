"""Finds the Python objects that the user's functions can reach by name."""

import dis
import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from uplift_nb._core.source import is_user_file
from uplift_nb._tf.keras_versions import is_loader

CONTAINERS = (list, dict, set, deque)
# Of a large container, only this many items are looked into. They tend to be all alike.
MOST_ITEMS = 200
_PLAIN = (int, float, str, bytes, bool, type(None))
# Where TensorFlow's and Keras's wrappers keep the user's code.
_WRAPPED = ("_python_function", "_func", "_generator", "_function", "__wrapped__")


@dataclass
class Reach:
    """Each object comes with the name under which it was first met."""

    objects: dict[int, tuple[str, Any]] = field(default_factory=dict)
    bindings: list[tuple[Any, str]] = field(default_factory=list)  # a cell or a dict, and the key
    codes: list[CodeType] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.objects.values())


def reach(roots: Iterable[Any], attributes: Iterable[str] = ()) -> Reach:
    """Attributes are followed if some code that is reached names them, or `attributes` does."""
    walker = _Walker({"__call__", "__iter__", "__getitem__", "call", *attributes})
    for root in roots:
        walker.add(getattr(root, "__name__", type(root).__name__), root)
    walker.run()
    return walker.found


def comes_from(value: Any, *packages: str) -> bool:
    packages += ("tf_keras",) * ("keras" in packages)
    return any(str(kind.__module__).split(".")[0] in packages for kind in type(value).__mro__)


def is_users_class(kind: type) -> bool:
    codes = (getattr(member, "__code__", None) for member in list(vars(kind).values()))
    is_written = any(isinstance(c, CodeType) and _is_users(c) for c in codes)
    return is_written or kind.__module__ == "__main__"


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def _is_users(code: CodeType) -> bool:
    """Libraries generate methods under the name "<string>", as `dataclass` does."""
    is_rewritten = "__autograph_generated_file" in code.co_filename
    return is_rewritten or (is_user_file(code.co_filename) and code.co_filename != "<string>")


class _Walker:
    def __init__(self, names: set[str]) -> None:
        self.found = Reach()
        self._names = names
        self._queue: deque[tuple[str, Any]] = deque()
        self._owners: list[tuple[Any, set[str]]] = []  # with the attributes already followed

    def add(self, name: str, value: Any) -> None:
        if type(value) not in _PLAIN and id(value) not in self.found.objects:
            self.found.objects[id(value)] = (name, value)
            self._queue.append((name, value))

    def run(self) -> None:
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for owner, followed in self._owners:
                self._follow(owner, self._names - followed)
                followed |= self._names

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._function(name, value)
        elif kind is MethodType:
            self.add(name, value.__func__)
            self.add(type(value.__self__).__name__, value.__self__)
        elif kind is functools.partial:
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add(name, part)
        elif inspect.isbuiltin(value):
            self.add(name, value.__self__)
        elif issubclass(kind, (*CONTAINERS, tuple)):
            with suppress(RuntimeError):  # it changed meanwhile
                items = value.values() if issubclass(kind, dict) else value
                for _, item in zip(range(MOST_ITEMS), items, strict=False):
                    self.add(name, item)
        elif issubclass(kind, ModuleType):
            path = vars(value).get("__file__")
            if isinstance(path, str) and is_user_file(path):
                self._owners.append((value, set()))
        elif issubclass(kind, type):
            if is_users_class(value):
                self._owners.append((value, set()))
        else:
            self._instance(name, value)

    def _instance(self, name: str, value: Any) -> None:
        if type(value) is SimpleNamespace or any(map(is_users_class, type(value).__mro__)):
            self._owners.append((value, set()))
        if comes_from(value, "tensorflow", "keras"):
            for key in _WRAPPED:
                self.add(name, inspect.getattr_static(value, key, None))
            if hasattr(type(value), "_flatten_layers"):
                for layer in value._flatten_layers():
                    self.add(layer.name, layer)

        if is_loader(value):  # one of Keras's own counts its batches, to seed the next
            own = vars(value)
            self.found.bindings += [(own, key) for key in own if _is_state(value, key, own[key])]

    def _function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        is_users = _is_users(code) or function.__module__ in (None, "__main__")
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                value = cell.cell_contents
                if is_users:
                    self.found.bindings.append((cell, key))
                    self.add(key, value)
                elif callable(value) or key == "generator_state":
                    self.add(name, value)  # a library's wrapper
        if not is_users:
            return
        self.found.codes.append(code)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.add(name, value)
        scope = function.__globals__
        for step in instructions(code):
            if step.opname.endswith("_GLOBAL") and step.argval in scope:
                self.found.bindings.append((scope, step.argval))
                self.add(step.argval, scope[step.argval])
            elif step.opname.endswith(("_ATTR", "_METHOD")):
                self._names.add(step.argval)

    def _follow(self, owner: Any, names: set[str]) -> None:
        own = getattr(owner, "__dict__", {})
        for name in names:
            value = inspect.getattr_static(owner, name, None)
            if name in own and type(own) is dict and _is_state(owner, name, value):
                self.found.bindings.append((own, name))
            self.add(name, value.fget if type(value) is property else value)


def _is_state(owner: Any, name: str, value: Any) -> bool:
    """Keras builds its objects as they are first used, and that must not be undone."""
    if not comes_from(owner, "keras"):
        return True
    return name != "built" and (type(value) in _PLAIN or hasattr(value, "__array__"))


def bound_to(holder: Any, key: str) -> Any:
    return holder.cell_contents if type(holder) is CellType else holder.get(key)
