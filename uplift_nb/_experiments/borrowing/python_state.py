"""Saves the Python objects that the user's functions can reach, and puts them back in place."""

import ast
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from uplift_nb._core.source import is_users_class, module_of
from uplift_nb._experiments.borrowing import kinds
from uplift_nb._experiments.borrowing.reachable import Reachable, slots_of

# The smallest arrays are copied, up to this in all. The others are made read-only meanwhile.
MOST_ARRAY_BYTES = 512e6
_UNSET = object()

Restore = Callable[[], object]


class PythonState:
    """Names, attributes, the items of containers, and positions in files."""

    def __init__(self, found: Reachable) -> None:
        self._steps: list[Restore] = [
            partial(_rebind, scope, key, scope.get(key, _UNSET))
            for (_, key), scope in found.names.items()
        ]
        self._steps += [step for _, value in found for step in _saved(value)]
        self._plain = [(container, container.copy()) for container in found.plain]

    def restore(self) -> None:
        for container, saved in self._plain:
            container.clear()
            (container.extend if type(container) is list else container.update)(saved)
        for step in self._steps:
            step()


class Arrays:
    """NumPy's arrays, and the tables of pandas that are made of them."""

    def __init__(self, found: Reachable) -> None:
        arrays = [(n, v) for n, v in found if issubclass(type(v), np.ndarray) and v.flags.writeable]
        arrays.sort(key=lambda pair: pair[1].nbytes)
        self._copies: list[tuple[Any, Any]] = []
        self.locked: list[tuple[str, Any]] = []
        room = MOST_ARRAY_BYTES
        for name, array in arrays:
            if array.nbytes <= room and not isinstance(array, np.memmap):
                room -= array.nbytes
                self._copies.append((np.asarray(array), np.array(array)))
            else:
                self.locked.append((name, array))
        self._tables = [
            (v, v._mgr)
            for _, v in found
            if module_of(type(v)).startswith("pandas") and hasattr(v, "_mgr")
        ]

    def lock(self) -> None:
        for _, array in self.locked:
            array.flags.writeable = False
        for table, columns in self._tables:  # a new or a replaced column then goes to the copy
            vars(table)["_mgr"] = columns.copy(deep=False)

    def restore(self) -> None:
        for table, columns in self._tables:
            vars(table)["_mgr"] = columns
        # A view can be opened only after the array that owns its memory.
        for _, array in sorted(self.locked, key=lambda pair: _depth(pair[1])):
            array.flags.writeable = True
        for array, saved in self._copies:
            np.copyto(array, saved)


def lend_counters(found: Reachable) -> None:
    """Call once the names are saved. Only its `repr` tells where a counter stands."""
    copies = {
        counter: count(*ast.literal_eval(f"[{repr(counter)[6:-1]}]"))
        for counter, _ in found.counters
    }
    for counter, rebind in found.counters:
        rebind(copies[counter])


def _depth(array: Any) -> int:
    return 1 + _depth(array.base) if isinstance(array, np.ndarray) else 0


def _saved(value: Any) -> Iterator[Restore]:
    kind = type(value)
    if kind is CellType:
        yield _saved_attribute(value, "cell_contents")
    elif issubclass(kind, type):
        if is_users_class(value):
            yield partial(_reset_class, value, dict(vars(value)))
    elif issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):
            if not value.writable():
                yield partial(_seek, value, value.tell())
    elif not (kind in (FunctionType, ModuleType, np.ndarray) or kinds.is_inert(value)):
        if base := next((base for base in kinds.CONTAINERS if issubclass(kind, base)), None):
            yield partial(_refill, base, value, _contents(base, value))
        if type(attributes := getattr(value, "__dict__", None)) is dict:
            yield partial(_refill, dict, attributes, _contents(dict, attributes))
        yield from (_saved_attribute(value, slot.__name__) for slot in slots_of(value))


def _seek(file: Any, position: int) -> None:
    if type(file) in (io.BufferedReader, io.TextIOWrapper):
        # A forked worker moves the system's position, which a seek inside the buffer would keep.
        file.seek(0, io.SEEK_END)
    file.seek(position)


def _contents(base: Any, container: Any) -> list[Any]:
    """Through the base class, since a subclass may track or forbid what is done to it."""
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def _refill(base: Any, container: Any, saved: list[Any]) -> None:
    now = _contents(base, container)
    if issubclass(base, dict):
        flat = [[part for pair in pairs for part in pair] for pairs in (now, saved)]
        if not _are_identical(*flat):
            base.clear(container)
            for key, value in saved:
                base.__setitem__(container, key, value)
    elif not _are_identical(now, saved):
        base.clear(container) if hasattr(base, "clear") else base.__delitem__(
            container, slice(None)
        )
        (base.update if base is set else base.extend)(container, saved)


def _are_identical(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(a is b for a, b in zip(ours, theirs, strict=True))


def _rebind(scope: dict[str, Any], key: str, value: Any) -> None:
    if value is _UNSET:
        scope.pop(key, None)
    else:
        scope[key] = value


def _saved_attribute(owner: Any, name: str) -> Restore:
    def unset() -> None:
        with suppress(AttributeError, ValueError):
            object.__delattr__(owner, name)

    try:
        return partial(object.__setattr__, owner, name, getattr(owner, name))
    except (AttributeError, ValueError):
        return unset


def _reset_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() - saved.keys():
        delattr(kind, name)
    for name, value in saved.items():
        if vars(kind).get(name, _UNSET) is not value:
            setattr(kind, name, value)
