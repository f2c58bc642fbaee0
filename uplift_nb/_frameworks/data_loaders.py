"""Recognises and copies PyTorch's DataLoader, which any framework may train on."""

import copy
import sys
from typing import Any
from weakref import WeakKeyDictionary

from uplift_nb._core.edits import CallSite
from uplift_nb._core.source import is_users_code

# The call in the user's code that made each loader, or the one that it is a copy of.
SITES: WeakKeyDictionary[Any, CallSite] = WeakKeyDictionary()


def is_data_loader(value: Any) -> bool:
    """A library's subclass with an `__iter__` of its own may read another loader's settings."""
    torch = sys.modules.get("torch")
    if not (torch and issubclass(type(value), torch.utils.data.DataLoader)):
        return False
    method = type(value).__iter__
    return method is torch.utils.data.DataLoader.__iter__ or is_users_code(method.__code__)


def copy_loader(loader: Any, **settings: Any) -> Any:
    """The copy shares the dataset, the samplers and the generator, and has no workers yet."""
    other = copy.copy(loader)
    vars(other).update(settings, _iterator=None)
    if loader in SITES:
        SITES[other] = SITES[loader]
    return other
