"""Goes through a large container a level at a time, as a million annotations may be in one."""

import gc
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uplift_nb._core.source import is_users_class
from uplift_nb._experiments.purity import libraries

MANY_ITEMS = 200
# Of many objects of one class, this many are looked into one by one, with their methods.
FIRST_OF_A_CLASS = 4


@dataclass
class Contents:
    containers: list[Any] = field(default_factory=list)  # exactly a dict, a list or a set
    arrays: list[Any] = field(default_factory=list)
    others: list[Any] = field(default_factory=list)


def contents_of(items: list[Any]) -> Contents:
    found, seen = Contents(), set[int]()
    while items:
        by_kind: dict[type, list[Any]] = {}
        for kind in set(map(type, items)):
            if not issubclass(kind, libraries.IMMUTABLE):
                some: list[Any] = [item for item in items if type(item) is kind]
                if kind is not tuple:  # a circle has to pass through something else
                    new = {id(item): item for item in some if id(item) not in seen}
                    some = list(new.values())
                    seen.update(new)
                by_kind |= {kind: some} if some else {}
        holders = []
        for kind, some in by_kind.items():
            if kind in (dict, list, set, tuple):
                found.containers += [] if kind is tuple else some
                holders += some
            elif kind is np.ndarray and not any(array.dtype.hasobject for array in some):
                found.arrays += some
            elif _holds_only_attributes(kind, some[0]):
                found.others += some[:FIRST_OF_A_CLASS]
                rest = some[FIRST_OF_A_CLASS:]
                holders.append([tuple(r) if isinstance(r, tuple) else vars(r) for r in rest])
            else:
                found.others += some
        items = gc.get_referents(*holders)
    return found


def _holds_only_attributes(kind: type, example: Any) -> bool:
    if issubclass(kind, tuple):
        return True
    is_own = all(map(is_users_class, kind.__mro__[:-1])) or libraries.is_record(example)
    return is_own and hasattr(example, "__dict__") and not hasattr(kind, "__next__")
