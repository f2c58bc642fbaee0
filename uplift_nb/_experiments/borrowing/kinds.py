"""Sorts the objects that the user's code can reach, by what it takes to put them back."""

import array
import io
import queue
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from types import MethodDescriptorType, SimpleNamespace, WrapperDescriptorType
from typing import Any

from uplift_nb._core.source import is_users_code, module_of
from uplift_nb._experiments import facts
from uplift_nb._experiments.purity.libraries import words

CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray, array.array)

ONE_SHOT = "a one-shot generator, queue or stream, which reading would use up"
WRITTEN = "which is open for writing"
HIDDEN = "whose state cannot be found"
CHECKPOINTS = "which writes and deletes checkpoints"

# Written in C, but all that they hold is in their items or their attributes.
_TRANSPARENT = (
    object,
    tuple,
    frozenset,
    defaultdict,
    SimpleNamespace,
    threading.local,
    *CONTAINERS,
)
# Using an object of these packages changes nothing that a later result depends on.
_INERT = words(
    "uplift_nb logging threading thread weakref typing abc operator struct decimal zoneinfo uuid "
    "IPython pyarrow PIL tokenizers transformers sentencepiece tiktoken h5py"
)
# The parts of these that are written in C only compute. Their Python objects are saved.
_COMPUTING = words("numpy pandas scipy sklearn cv2 functools typing")
# These keep their state, or send it, where we do not look.
_ELSEWHERE = words("wandb mlflow neptune comet_ml clearml tensorboardX aim dvclive")
# So do these when they train.
_OTHER_MODELS = words("sklearn xgboost lightgbm")


def packages_of(value: Any) -> set[str]:
    modules = (module_of(kind) for kind in type(value).__mro__)
    names = [value.__name__] if type(value) is type(sys) else modules
    return {name.partition(".")[0].lstrip("_") for name in names}


def comes_from(value: Any, *packages: str) -> bool:
    return not packages_of(value).isdisjoint(packages)


def framework_of(value: Any) -> facts.CodeFacts | None:
    packages = packages_of(value)
    return next((each for each in facts.FRAMEWORKS if packages.intersection(each.packages)), None)


def is_inert(value: Any) -> bool:
    """Whether there is nothing in it to save, or its framework's adapter saves it."""
    if framework := framework_of(value):
        return framework.is_inert(value)
    kind = type(value)
    package = module_of(kind).partition(".")[0].lstrip("_")  # a user's subclass is not inert
    return (package in _INERT and kind is not threading.local) or issubclass(kind, io.IOBase)


def obstacle_in(value: Any, *, is_step: bool) -> str | None:
    """Why it could not be put back, as a clause that follows its name."""
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return _obstacle_in_file(value)
    if issubclass(kind, queue.Queue | queue.SimpleQueue) or is_stream(kind):
        return ONE_SHOT
    if kind.__name__ == "CheckpointManager":
        return CHECKPOINTS
    if comes_from(value, "h5py"):
        file = getattr(value, "file", None) if value else None
        return WRITTEN if file and file.mode != "r" else None
    if comes_from(value, *_ELSEWHERE):
        return HIDDEN
    is_object = not issubclass(kind, type | type(sys))
    is_unsaved = any(kind.__name__ in each.unsaved_classes for each in facts.FRAMEWORKS)
    if is_step and is_object and (is_unsaved or comes_from(value, *_OTHER_MODELS)):
        return HIDDEN
    if not is_object or is_inert(value) or framework_of(value):
        return None
    natives = [base for base in kind.__mro__ if base not in _TRANSPARENT and _is_native(base)]
    is_hidden = any(module_of(base).partition(".")[0] not in _COMPUTING for base in natives)
    return HIDDEN if is_hidden or kind.__name__.startswith(("Video", "SeedSequence")) else None


def is_stream(kind: type) -> bool:
    # Some loaders can be iterated, and also be indexed.
    is_iterator = hasattr(kind, "__next__") and not hasattr(kind, "__getitem__")
    is_iterator = is_iterator and not _rewinds(kind)
    return is_iterator or any(hasattr(kind, name) for name in ("recv", "get_nowait", "dequeue"))


def _rewinds(kind: type) -> bool:
    """Whether it is its own iterator, and a class of the user's that starts anew in `__iter__`."""
    code = getattr(getattr(kind, "__iter__", None), "__code__", None)
    return bool(code and is_users_code(code) and code.co_names)


def _obstacle_in_file(file: Any) -> str | None:
    if file.closed or file in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return None
    if file.writable():
        return WRITTEN
    with suppress(OSError):  # a pipe has no position, nor has a text file after `next`
        return None if file.seekable() and file.tell() >= 0 else ONE_SHOT
    return ONE_SHOT


def _is_native(kind: type) -> bool:
    """Whether it is written in C, and so may hold more than its attributes show."""
    members = list(vars(kind).values())
    methods = (m for m in members if isinstance(m, MethodDescriptorType | WrapperDescriptorType))
    creator = getattr(vars(kind).get("__new__"), "__self__", None)
    return creator is kind or any(method.__objclass__ is kind for method in methods)
