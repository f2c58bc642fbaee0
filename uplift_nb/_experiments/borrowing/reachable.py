"""Finds the Python objects that the user's functions can reach."""

import dis
import functools
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from uplift_nb._core.risks import RANDOM, STATE
from uplift_nb._core.source import is_users_class, is_users_code, is_users_module
from uplift_nb._experiments import facts
from uplift_nb._experiments.borrowing import bulk, kinds
from uplift_nb._experiments.purity import libraries
from uplift_nb._experiments.purity.analysis import analyse

MOST_OBJECTS = 2_000_000
# A glance takes in so many objects, nearest first, and so many items of each container.
GLANCED_OBJECTS, GLANCED_ITEMS = 3000, 50
_is_glancing = ContextVar("is_glancing", default=False)
_CALLED_UNNAMED = (
    *("__call__", "__iter__", "__next__", "__getitem__", "__setitem__", "__len__", "__getattr__"),
    *("__enter__", "__exit__", "__iadd__", "__getitems__", "call", "build", "forward"),
)
_METHODS = (FunctionType, property, staticmethod, classmethod)
_REFLECTION = {"getattr", "setattr", "vars", "__dict__", "globals"}


@dataclass
class Reachable:
    """Each object comes with the name under which it was first met."""

    objects: dict[int, tuple[str, Any]] = field(default_factory=dict)
    # The globals that the code names, set or not, and the cells of its closures.
    names: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    # An `itertools.count` cannot be set back, so whatever names it gets a copy meanwhile.
    counters: list[tuple[Any, Callable[[Any], None]]] = field(default_factory=list)
    plain: list[Any] = field(default_factory=list)  # the dicts, lists and sets in large containers
    codes: list[CodeType] = field(default_factory=list)
    obstacles: list[tuple[str, str]] = field(default_factory=list)  # a name, and what it is

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.objects.values())


def find_reachable(
    roots: Iterable[Any],
    attributes: Iterable[str] = (),
    *,
    is_step: bool = False,
    is_pure: Callable[[Any], bool] = lambda function: False,
) -> Reachable:
    """Of the user's own objects, attributes are followed if the code or `attributes` names them."""
    walker = _Walker({*_CALLED_UNNAMED, *attributes}, is_step, is_pure)
    for root in roots:
        walker.add(getattr(root, "__name__", type(root).__name__), root, is_used=True)
    walker.run()
    for key in walker.unreadable:
        del walker.found.objects[key]
    return walker.found


@contextmanager
def glancing() -> Iterator[None]:
    """What is found meanwhile is quick to find and incomplete, so nothing may be borrowed by it."""
    token = _is_glancing.set(True)
    try:
        yield
    finally:
        _is_glancing.reset(token)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def slots_of(value: Any) -> list[Any]:
    members = (
        m for kind in type(value).__mro__ if "__slots__" in vars(kind) for m in vars(kind).values()
    )
    return [member for member in members if isinstance(member, MemberDescriptorType)]


class _Walker:
    """An object is "used" if code names it. What a model merely holds is saved where it can be."""

    def __init__(self, names: set[str], is_step: bool, is_pure: Callable[[Any], bool]) -> None:
        self.found = Reachable()
        self.unreadable: set[int] = set()
        self._names = names
        self._is_step = is_step
        self._is_pure = is_pure
        self._most_items = GLANCED_ITEMS if _is_glancing.get() else None
        self._used: set[int] = set()
        self._members: Callable[[Any], set[str]] = functools.cache(_list_members)
        self._queue: deque[tuple[str, Any, bool]] = deque()
        self._owners: list[tuple[str, Any, set[str]]] = []  # with the attributes followed so far

    def add(self, name: str, value: Any, *, is_used: bool) -> None:
        is_new = id(value) not in (self._used if is_used else self.found.objects)
        if is_new and not issubclass(type(value), libraries.IMMUTABLE):
            self.found.objects.setdefault(id(value), (name, value))
            self._used.update([id(value)] * is_used)
            self._queue.append((name, value, is_used))

    def _add_bound(self, name: str, value: Any, rebind: Callable[[Any], None]) -> None:
        if type(value) is itertools.count:
            self.found.counters.append((value, rebind))
        else:
            self.add(name, value, is_used=True)

    def run(self) -> None:
        while self._queue:
            while self._queue:
                name, value, is_used = self._queue.popleft()
                if self._most_items and len(self.found.objects) > GLANCED_OBJECTS:
                    return
                if len(self.found.objects) > MOST_OBJECTS:
                    self.found.obstacles.append((name, f"which has over {MOST_OBJECTS:,} parts"))
                    return
                with self._looking_at(name, value):
                    self._visit(name, value, is_used)
            for name, owner, followed in self._owners:
                with self._looking_at(name, owner):
                    self._follow_all(owner, followed)

    @contextmanager
    def _looking_at(self, name: str, value: Any) -> Iterator[None]:
        """A `__getattr__` or a proxy may raise anything."""
        try:
            yield
        except Exception:
            self.unreadable.add(id(value))
            self.found.obstacles += [(name, kinds.HIDDEN)] * (id(value) in self._used)

    def _follow_all(self, owner: Any, followed: set[str]) -> None:
        wanted = set(self._names)
        if wanted & _REFLECTION and not isinstance(owner, ModuleType):
            wanted.update(getattr(owner, "__dict__", ()))
        if not isinstance(owner, ModuleType | type):  # a large model has thousands
            wanted &= {*getattr(owner, "__dict__", ()), *self._members(type(owner))}
        for name in wanted - followed - {"__init__", "__dict__", "__class__"}:
            self._follow(owner, name)
        followed |= wanted

    def _visit(self, name: str, value: Any, is_used: bool) -> None:
        kind = type(value)

        def add_all(parts: Iterable[Any]) -> None:
            for part in parts:
                self.add(name, part, is_used=is_used)

        if kind in (FunctionType, MethodType) and self._is_pure(value):
            self._vouched(value)
        elif kind is FunctionType:
            self._function(name, value, is_used)
        elif kind is MethodType or inspect.isbuiltin(value):
            add_all([getattr(value, "__func__", None), value.__self__])
        elif kind is functools.partial:
            add_all([value.func, *value.args, *value.keywords.values()])
        elif kind in (property, staticmethod, classmethod):
            add_all(getattr(value, key, None) for key in ("fget", "fset", "__func__"))
        elif kind.__name__ == "_lru_cache_wrapper":
            add_all([value.__wrapped__])
            if {risk.kind for risk in analyse(value.__wrapped__).risks} & {RANDOM, STATE}:
                self.found.obstacles.append((name, kinds.HIDDEN))
        elif issubclass(kind, np.ndarray):
            held = value.flat if value.dtype.kind == "O" else ()
            self._add_items(name, list(itertools.islice(held, self._most_items)), is_used)
        elif kind.__module__ == "builtins" and issubclass(kind, (*kinds.CONTAINERS, tuple)):
            self._add_items(name, value, is_used)
        elif not issubclass(kind, libraries.GENERATORS):
            if is_used and (obstacle := kinds.obstacle_in(value, is_step=self._is_step)):
                self.found.obstacles.append((name, obstacle))
            else:
                self._object(name, value, is_used)

    def _add_items(self, name: str, container: Any, is_used: bool) -> None:
        items = list(itertools.islice(_items(container), self._most_items))
        if len(items) > bulk.MANY_ITEMS:
            contents = bulk.contents_of(items)
            self.found.plain += contents.containers
            self.found.objects.update((id(array), (name, array)) for array in contents.arrays)
            items = contents.others
        for item in items:
            self.add(name, item, is_used=is_used)

    def _vouched(self, function: Any) -> None:
        """What cannot be looked into is no obstacle then. All the rest is still saved."""
        inner = find_reachable([function], self._names)
        self.found.objects = inner.objects | self.found.objects
        self.found.names |= inner.names
        self.found.counters += inner.counters
        self.found.plain += inner.plain
        self.found.obstacles += [pair for pair in inner.obstacles if pair[1] != kinds.HIDDEN]

    def _object(self, name: str, value: Any, is_used: bool) -> None:
        if isinstance(value, ModuleType | type):
            if is_users_class(value) if isinstance(value, type) else is_users_module(value):
                self._owners.append((name, value, set()))
            return
        framework = kinds.framework_of(value)
        if framework and framework.is_array(value):
            return
        own_classes = [kind for kind in type(value).__mro__ if is_users_class(kind)]
        is_frameworks = framework is not None
        is_named = bool(own_classes) or is_frameworks or libraries.is_record(value)
        if is_named:
            self._owners.append((name, value, set()))
        for kind in own_classes:
            self.add(kind.__name__, kind, is_used=True)
        wrapped = (key for each in facts.FRAMEWORKS for key in each.wrapper_attributes)
        for key in (*wrapped, "__wrapped__") if is_frameworks else ():
            with suppress(AttributeError):  # `getattr` would also run the user's `__getattr__`
                self.add(name, object.__getattribute__(value, key), is_used=is_used)
        if kinds.is_inert(value):
            return
        self._add_items(name, value, is_used)
        if kinds.comes_from(value, "pandas"):
            blocks = getattr(getattr(value, "_mgr", None), "blocks", ())
            for values in (getattr(block.values, "_ndarray", block.values) for block in blocks):
                self.add(name, values, is_used=is_used)
        elif is_frameworks or not is_named:
            # An autologger's wrapper of `fit` is never called, and must not be in the way.
            held = [v for k, v in getattr(value, "__dict__", {}).items() if k != "fit"]
            held += [getattr(value, slot.__name__, None) for slot in slots_of(value)]
            for part in held:
                self.add(name, part, is_used=is_used and not is_frameworks)

    def _function(self, name: str, function: FunctionType, is_used: bool) -> None:
        code = function.__code__
        is_users = is_users_code(code) or function.__module__ in (None, "__main__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        scope, enclosed = function.__globals__, {}
        for key, cell in cells.items():
            with suppress(ValueError):  # not assigned yet
                enclosed[key] = cell.cell_contents
        if not is_users:
            # A library's wrapper, or a function of a library that keeps its own state.
            self.add(name, sys.modules.get(function.__module__), is_used=is_used)
            for key, value in enclosed.items():
                if callable(value) or key == "generator_state":
                    self.add(name, value, is_used=is_used and not callable(value))
            return
        self.found.codes.append(code)
        self.found.objects.update({id(cell): (key, cell) for key, cell in cells.items()})
        last_first = code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        defaults = dict(zip(*last_first, strict=False)) | (function.__kwdefaults__ or {})
        for key, value in (*defaults.items(), (name, vars(function))):
            self.add(key, value, is_used=True)
        for key in enclosed.keys() - {"ag__"}:  # that holds AutoGraph's operators
            self._add_bound(
                key, enclosed[key], functools.partial(setattr, cells[key], "cell_contents")
            )
        for step, following in itertools.pairwise(instructions(code)):
            key = step.argval
            if step.opname.endswith(("_ATTR", "_METHOD")):
                self._names.add(key)
            elif step.opname == "IMPORT_NAME":
                self.add(key, sys.modules.get(key), is_used=True)
            elif step.opname.endswith("_GLOBAL") or (
                step.opname == "LOAD_DEREF" and key in enclosed
            ):
                if key not in enclosed:
                    self._global(scope, key)
                self._check_use(key, enclosed.get(key, scope.get(key)), scope, following)

    def _global(self, scope: dict[str, Any], name: str) -> None:
        self.found.names[id(scope), name] = scope
        self._add_bound(name, scope.get(name), functools.partial(scope.__setitem__, name))

    def _check_use(
        self, name: str, value: Any, scope: dict[str, Any], following: dis.Instruction
    ) -> None:
        self._names.update({name} & _REFLECTION)
        if name == "globals":
            self.found.names.update({(id(scope), key): scope for key in scope})
        if value is sys and following.argval == "stdin":
            self.found.obstacles.append(("sys.stdin", kinds.ONE_SHOT))
        is_closing = following.opname.endswith("_WITH") or following.argval == "close"
        if is_closing and hasattr(type(value), "seek"):
            self.found.obstacles.append((name, "a file that it would close"))

    def _follow(self, owner: Any, name: str) -> None:
        own = getattr(owner, "__dict__", {})
        value = inspect.getattr_static(owner, name, None)
        if isinstance(owner, ModuleType):
            self._global(own, name)
        elif type(own) is dict and name in own:
            self._add_bound(name, own[name], functools.partial(own.__setitem__, name))
        elif isinstance(value, MemberDescriptorType) and not isinstance(owner, type):
            self.add(name, getattr(owner, name, None), is_used=True)
        elif isinstance(value, functools.cached_property):
            self.add(name, value.func, is_used=True)
        elif isinstance(value, _METHODS) or not hasattr(type(value), "__get__"):
            self.add(name, value, is_used=True)
        else:  # another descriptor, such as a compiled method
            self.add(name, getattr(value, "__wrapped__", None), is_used=True)


def _list_members(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name in vars(base)}


def _items(value: Any) -> Iterable[Any]:
    base = next(
        (kind for kind in (dict, list, set, deque, tuple) if issubclass(type(value), kind)), None
    )
    if base is None:
        return []
    return dict.values(value) if base is dict else base.__iter__(value)
