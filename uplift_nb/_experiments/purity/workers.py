"""What could differ if a dataset's code ran in worker processes, each with its own copy of it.

Nothing is cached there, so the code need not be repeatable: it may read a clock, or draw from a
generator that it seeds itself. It must keep nothing between calls, and read nothing that training
changes.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from uplift_nb._core.risks import CHANGING, RANDOM, STATE, UNKNOWN, Risk
from uplift_nb._core.source import is_users_code, module_of
from uplift_nb._experiments import facts
from uplift_nb._experiments.purity import libraries
from uplift_nb._experiments.purity.analysis import ANY, Analysis, Keywords, stand_in
from uplift_nb._experiments.purity.changes import when_changed
from uplift_nb._experiments.purity.constants import Read
from uplift_nb._experiments.purity.outside import Outside, describe, is_among, is_users, name_of
from uplift_nb._experiments.purity.values import Frame, Value, join, name_in, of_object

# The kind of risk in reading what is changed between epochs only. New workers see such a change.
BY_EPOCH = "by epoch"

# Their functions compute from their arguments. Their datasets and transforms call their parts.
_TOOLS = libraries.words(
    "torch torchvision torchaudio transformers tokenizers datasets albumentations timm kornia "
    "einops pyarrow pandas PIL sklearn"
)
_ALSO_HARMLESS = re.compile(r"time\.|jax\..*tree|builtins\.(hasattr|type|callable|super)$")
_DRAWS = re.compile(r"(normal|uniform|bernoulli|multinomial|poisson|exponential|geometric)_?$")
_WRITES = re.compile(r"save|write|dump")
_COPYING = re.compile(r"clone$|tensor$|cat$|rand|_like$")
# The methods by which a loader or a tool calls an object.
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
# Of a container, so many items are followed, and one more of each other type.
_MOST_ITEMS = 20


def risks_in_workers(part: Any, is_pure: Callable[[Any], bool]) -> list[Risk]:
    """`part` is a dataset, a sampler or a function."""
    if part is None or any(each.is_array(part) for each in facts.FRAMEWORKS):
        return []
    if type(part) in (list, dict, np.ndarray) and not is_pure(part):
        name = type(part).__name__
        return [Risk(UNKNOWN, f"it is a plain `{name}`, which training may change", name)]
    # Vouching cannot mean that a dataset which is told the epoch has no use for it.
    by_epoch = [r for r in _InWorkers(lambda _: False).find_risks(part) if r.kind == BY_EPOCH]
    return list(dict.fromkeys([*_InWorkers(is_pure).find_risks(part), *by_epoch]))


def is_vouched_for(function: Any, pure: Sequence[Any]) -> bool:
    """A class, or its name, stands for its methods."""
    name = _full_name(function)
    classes = [_full_name(entry) for entry in pure if isinstance(entry, type)]
    words = [*classes, *(entry for entry in pure if isinstance(entry, str))]
    forms = {name, *name.split(".")} - set(_ENTRIES)
    return is_among(function, list(pure)) or not forms.isdisjoint(words)


def _full_name(function: Any) -> str:
    return str(getattr(function, "__qualname__", name_of(function))).rpartition("<locals>.")[2]


def _name_reader(read: Read) -> str:
    """As `pure=` would take it."""
    is_method = read.owner is not None and read.code.co_varnames[:1] == ("self",)
    if read.owner is None or (is_users(read.owner) and not is_method):
        return read.code.co_name
    return type(read.owner).__name__


def _is_tool(value: Any) -> bool:
    owner = value if inspect.isroutine(value) or isinstance(value, type) else type(value)
    module = module_of(owner) or module_of(type(getattr(value, "__self__", None)))
    return module.partition(".")[0] in _TOOLS


def _is_harmless(value: Any) -> bool:
    is_named = callable(value) and isinstance(getattr(value, "__name__", None), str)
    return is_named and bool(_ALSO_HARMLESS.match(libraries.path_of(value)))


def _draws(name: str) -> bool:
    return libraries.risk_of_method(name) == RANDOM or bool(_DRAWS.match(name))


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


class _WorkersOutside(Outside):
    def __init__(self, is_pure: Callable[[Any], bool]) -> None:
        super().__init__([])
        self._is_pure = is_pure

    def is_vouched_for(self, function: Any) -> bool:
        return self._is_pure(function)

    def flag(self, kind: str, what: str, function: Any) -> None:
        name = _full_name(function)
        self.risks.append(Risk(kind, describe(kind, what, name), name))

    def resolve(self, name: str, value: Any, frame: Frame) -> Value:
        if any(each.is_array(value) for each in facts.FRAMEWORKS):
            return Value(shares=frozenset([name]))
        if module_of(type(value)) == "logging":
            return Value()
        if isinstance(value, dict | list | tuple) and not is_users(value):
            return self._resolve_items(name, value, frame)
        if is_users(value) or libraries.is_data(value):
            return super().resolve(name, value, frame)
        if _is_tool(value) and (type(value).__name__ == "Generator" or _draws(name_of(value))):
            self.flag(RANDOM, name, frame.function)
        if _is_tool(value) or _is_harmless(value):
            return of_object(value)
        return super().resolve(name, value, frame)

    def _resolve_items(self, name: str, container: Any, frame: Frame) -> Value:
        items = container.values() if isinstance(container, Mapping) else container
        one_of_each = dict(zip(map(type, items), items, strict=True))
        some = [*islice(items, _MOST_ITEMS), *one_of_each.values()]
        found = join(self.resolve(name, item, frame) for item in some)
        is_fixed = isinstance(container, tuple) and not found.shares
        return Value(found.objects, shares=frozenset([] if is_fixed else [name]))


class _InWorkers(Analysis):
    def __init__(self, is_pure: Callable[[Any], bool]) -> None:
        super().__init__(_WorkersOutside(is_pure))
        self._entered: set[int] = set()

    def find_risks(self, part: Any) -> list[Risk]:
        outside = self._outside
        self.run(part, checks_reads=False)
        with self._giving_up(part):
            for read in outside.reads.values():
                self._check_read(read)
        return list(dict.fromkeys(outside.risks))

    def _check_read(self, read: Read) -> None:
        if when := when_changed(read, self._lines):
            # A value that is named for the epoch is taken to be set between epochs.
            is_by_epoch = when == "between runs" or "epoch" in read.name.lower()
            reader = _name_reader(read)
            reason = describe(CHANGING, read.name, reader)
            self._outside.risks.append(Risk(BY_EPOCH if is_by_epoch else CHANGING, reason, reader))

    def _call_in(self, node: ast.Call, frame: Frame) -> Value:
        if self._makes_seeded_generator(node):
            for argument in node.args:
                self._value(argument, frame)
            return Value(is_data=False)
        if isinstance(node.func, ast.Attribute) and name_in(node.func.value) == "super":
            return self._call_inherited(node, node.func.attr, frame)
        return super()._call_in(node, frame)

    def _call_inherited(self, node: ast.Call, name: str, frame: Frame) -> Value:
        given = join(self._value(each, frame) for each in [*node.args, *node.keywords])
        own = join(frame.variables[first] for first in frame.function.__code__.co_varnames[:1])
        results = []
        for owner in own.objects:
            methods = [vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)]
            later = (
                methods[methods.index(frame.function) + 1 :] if frame.function in methods else []
            )
            if later:
                results.append(self._call_one(MethodType(later[0], owner), [], {ANY: given}, frame))
            else:
                self._outside.flag(UNKNOWN, "super", frame.function)
        return join(results)

    def _call(
        self, callee: Value, args: list[Value], keywords: Keywords, frame: Frame, name: str
    ) -> Value:
        if callee.is_data and (callee.objects or not callee.shares):  # such as `transform=None`
            callee = Value(callee.objects, is_data=False)
            return super()._call(callee, args, keywords, frame, name) if callee.objects else Value()
        return super()._call(callee, args, keywords, frame, name)

    def _special(self, value: Value, method: str, args: list[Value], frame: Frame) -> Value:
        """A container and its items are not told apart, so this may be on either."""
        if not (value.is_data and value.objects):
            return super()._special(value, method, args, frame)
        having = [of_object(found) for found in value.objects if hasattr(type(found), method)]
        return join([value.part, *(self._special(each, method, args, frame) for each in having)])

    def _call_method(
        self, owner: Value, node: ast.Attribute, args: list[Value], keywords: Keywords, frame: Frame
    ) -> Value:
        name = node.attr
        if _draws(name):
            self._outside.flag(RANDOM, name_in(node), frame.function)
        if name in libraries.CHANGING_IN_PLACE or _is_in_place(name) or "inplace" in keywords:
            self._store(owner, node.value, frame, join(args))
        having = tuple(found for found in owner.objects if name in dir(found))
        if having:
            method = self._attribute(Value(having, is_data=False), name, frame)
            return self._call(method, args, keywords, frame, name)
        if owner.objects:  # as `items` does
            return owner.part
        return self._call_library(name, [owner, *args], keywords, frame)

    def _call_library(
        self, name: str, args: list[Value], keywords: Keywords, frame: Frame
    ) -> Value:
        if name in (*libraries.COLLECTING, "len"):  # these call none of the items
            return Value() if name == "len" else join(args).collected
        result = super()._call_library(name, args, keywords, frame)
        return Value() if _COPYING.search(name) and name != "as_tensor" else result

    def _call_one(self, callee: Any, args: list[Value], keywords: Keywords, frame: Frame) -> Value:
        function = callee.__func__ if isinstance(callee, MethodType) else callee
        if self._outside.is_vouched_for(function) or _is_harmless(callee):
            return Value()
        if isinstance(callee, MethodType) and _is_tool(function):
            # A torch module's `__call__` leads to the `forward` of the user's.
            is_call = "call" in function.__name__
            return self._enter_object(callee.__self__, args, keywords, frame, by_entries=is_call)
        if inspect.isroutine(callee) or isinstance(callee, type | ModuleType | functools.partial):
            if not _is_tool(callee):
                return super()._call_one(callee, args, keywords, frame)
            if _WRITES.search(name := name_of(callee)):
                self._outside.flag(STATE, name, frame.function)
            if args and _is_in_place(name):
                self._store(args[0], ast.Name(name), frame)
            return self._call_library(name, args, keywords, frame)
        if is_users(callee) or _is_tool(callee):
            return self._enter_object(callee, args, keywords, frame, by_entries=True)
        return super()._call_one(callee, args, keywords, frame)

    def _enter_object(
        self, owner: Any, args: list[Value], keywords: Keywords, frame: Frame, *, by_entries: bool
    ) -> Value:
        """Follows the user's methods. Without any, a library's code may call any of its parts."""
        methods = [inspect.getattr_static(type(owner), name, None) for name in _ENTRIES]
        own = [m for m in methods if isinstance(m, FunctionType) and is_users_code(m.__code__)]
        if own and by_entries:
            return join(self._call_one(MethodType(m, owner), args, keywords, frame) for m in own)
        if id(owner) not in self._entered and not self._outside.is_vouched_for(type(owner)):
            self._entered.add(id(owner))
            self._enter_parts(owner)
        return Value()

    def _enter_parts(self, owner: Any) -> None:
        outside, attributes = self._outside, getattr(owner, "__dict__", {})
        frame = Frame(stand_in(type(owner)), {})
        if attributes.get("_parameters"):  # a model, which may be the one that is being trained
            outside.flag(CHANGING, type(owner).__name__, frame.function)
        for name, value in attributes.items():
            if not name.startswith("_"):
                outside.note(
                    Read(name, value, "attribute", frame.function.__code__, {}, owner=owner)
                )
            for found in _called(outside.resolve(name, value, frame).objects):
                self._call_one(found, [], {ANY: Value()}, frame)


def _called(objects: Iterable[Any]) -> list[Any]:
    """Those among a tool's parts that it may run."""
    return [
        found
        for found in objects
        if not isinstance(found, type | ModuleType)
        and (_is_tool(found) or any(hasattr(type(found), name) for name in _ENTRIES))
    ]
