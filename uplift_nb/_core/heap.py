"""Finds the objects of a class, wherever in the process they are held."""

import gc
from collections import defaultdict, deque
from typing import Any


class Heap:
    """A framework alone makes up to a million objects, so they are gone through once, in C.

    It keeps all of them alive, itself too, until its `with` block ends. Frozen ones are not listed.
    """

    def __init__(self) -> None:
        objects, self._by_type = gc.get_objects(), defaultdict[type, list[Any]](list)
        groups = map(self._by_type.__getitem__, map(type, objects))
        deque(map(list.append, groups, objects), maxlen=0)

    def instances_of(self, *kinds: type) -> list[Any]:
        wanted = _subclasses(*kinds)
        return [each for kind, group in self._by_type.items() if kind in wanted for each in group]

    def instances_named(self, name: str) -> list[Any]:
        """For a class that cannot be imported."""
        groups = self._by_type.items()
        return [each for kind, group in groups if kind.__name__ == name for each in group]

    def __enter__(self) -> "Heap":
        return self

    def __exit__(self, *_: object) -> None:
        self._by_type.clear()


def _subclasses(*kinds: type) -> set[type]:
    return {*kinds, *(sub for kind in kinds for sub in _subclasses(*kind.__subclasses__()))}
