"""Saves the plain Python values that the user's functions can change, and puts them back."""

import copy
import io
import itertools
import queue
from collections import deque
from contextlib import suppress
from types import CellType
from typing import Any

import numpy as np

from uplift_nb._tf.borrowing.reach import CONTAINERS, Reach, bound_to, comes_from

# The smallest arrays are copied, up to this in all. The rest is taken for data, and only checked.
MOST_ARRAY_BYTES = 512e6
_CHECKED_VALUES = 4096
# Libraries whose models keep their weights where we do not look.
_FOREIGN = ("torch", "sklearn", "xgboost", "lightgbm", "flax")


def one_shot(found: Reach) -> str | None:
    """The name of something that reading would use up."""
    for name, value in found:
        if isinstance(value, queue.Queue | queue.SimpleQueue):
            return name
        is_harmless = isinstance(value, type | io.IOBase | itertools.count)
        # Keras's older loaders can be iterated, and also be indexed.
        if hasattr(type(value), "__next__") and not is_harmless and not hasattr(value, "__len__"):
            return name
    return None


def foreign(found: Reach, *also: str) -> str | None:
    """The name of something whose state cannot be saved."""
    for name, value in found:
        is_table = type(value).__name__ in ("MutableHashTable", "DenseHashTable")
        if is_table or (comes_from(value, *_FOREIGN, *also) and not isinstance(value, type)):
            return name
    return None


class PythonState:
    def __init__(self, found: Reach, *, keeps_appended: bool) -> None:
        """With `keeps_appended`, a list that only grows is taken for a log, and is left so."""
        self._keeps_appended = keeps_appended
        # What is None now is set up on first use, and later code may rely on that.
        self._bindings = [
            (holder, key, value)
            for holder, key in found.bindings
            if (value := bound_to(holder, key)) is not None
        ]
        self._containers = [
            (name, value, copy.copy(value))
            for name, value in found
            if isinstance(value, CONTAINERS) and not comes_from(value, "keras", "tensorflow")
        ]
        arrays = [(n, v) for n, v in found if type(v) is np.ndarray and v.flags.writeable]
        arrays.sort(key=lambda pair: pair[1].nbytes)
        small = int((np.cumsum([v.nbytes for _, v in arrays]) <= MOST_ARRAY_BYTES).sum())
        self._arrays = [(v, v.copy()) for _, v in arrays[:small]]
        self._large = [(n, v, _spot_check(v)) for n, v in arrays[small:]]
        self._files = []
        for _, value in found:
            if isinstance(value, io.IOBase):
                with suppress(OSError, ValueError):
                    if value.readable() and not value.writable():
                        self._files.append((value, value.tell()))

    def restore(self, *, all_of_it: bool = False) -> list[str]:
        """Returns a sentence for each thing that stays changed."""
        notes = []
        for holder, key, value in self._bindings:
            if type(holder) is CellType:
                holder.cell_contents = value
            else:
                holder[key] = value
        for name, container, saved in self._containers:
            if self._keeps_appended and not all_of_it and _only_grew(container, saved):
                notes.append(
                    f"Your code appended to `{name}` meanwhile, and that stays. Its first "
                    f"{len(saved):,} entries are the ones from before."
                )
            elif not _is_unchanged(container, saved):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(
                    saved
                )
        for array, saved_array in self._arrays:
            if array.shape == saved_array.shape and array.tobytes() != saved_array.tobytes():
                array[...] = saved_array
        for file, position in self._files:
            with suppress(OSError, ValueError):
                file.seek(position)
        return notes + [
            f"Your code changed the array `{name}` in place. It is too large to have been saved."
            for name, array, before in self._large
            if _spot_check(array) != before
        ]


def _spot_check(array: Any) -> bytes:
    return bytes(array.flat[:: max(array.size // _CHECKED_VALUES, 1)].tobytes())


def _starts_with(container: Any, saved: Any) -> bool:
    return all(a is b for a, b in zip(container, saved, strict=False))


def _only_grew(container: Any, saved: Any) -> bool:
    return (
        type(container) is list and len(container) > len(saved) and _starts_with(container, saved)
    )


def _is_unchanged(container: Any, saved: Any) -> bool:
    if len(container) != len(saved) or not _starts_with(container, saved):
        return False
    return not isinstance(container, dict) or _starts_with(container.values(), saved.values())
