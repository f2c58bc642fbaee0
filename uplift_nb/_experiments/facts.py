"""What the borrowing and the purity analysis are told about each framework's objects and code."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uplift_nb._core.heap import Heap


@dataclass(frozen=True, kw_only=True)
class CodeFacts:
    """Of a framework whose adapter saves its variables. None of this may import the framework."""

    packages: tuple[str, ...]
    # Whether one of its objects has nothing to save, beyond what the adapter saves.
    is_inert: Callable[[Any], bool]
    is_array: Callable[[Any], bool] = lambda value: False
    concatenate: Callable[[Sequence[Any]], Any] = np.concatenate  # its arrays
    # For a value that may be gone by the time of an experiment: what makes one that is as good.
    stand_in: Callable[[Any], Callable[[], Any] | None] = lambda value: None
    # The attributes in which its wrappers keep the user's code, and the function in a wrapper.
    wrapper_attributes: tuple[str, ...] = ()
    unwrap: Callable[[Any], Any | None] = lambda function: None
    # Classes whose state is not saved, so that a step must not use them.
    unsaved_classes: tuple[str, ...] = ()
    # Modules that call the user's input code from threads of their own.
    callers: tuple[str, ...] = ()
    # Modules that compile a step, and may write to a cache or run a compiler as they do.
    compilers: tuple[str, ...] = ()
    # Its own functions that count as the user's code, since they can be told to write files.
    loader_functions: tuple[str, ...] = ()
    # Of all objects of the process, those that training changes though no user's code names them.
    global_objects: Callable[[Heap], Sequence[Any]] = lambda heap: ()


# The registry of frameworks fills this. A framework comes before the one that it is built on.
FRAMEWORKS: list[CodeFacts] = []

_EXPERIMENT_MODULE = re.compile(r"uplift_nb\.(_experiments|_frameworks\.\w+\.experiments)\.")


def is_experiment_module(name: str) -> bool:
    """Whether it is one of ours that runs borrowed code."""
    return bool(_EXPERIMENT_MODULE.match(name))
