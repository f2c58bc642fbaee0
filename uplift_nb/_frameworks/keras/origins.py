"""The lines at which models were compiled and loaders were made."""

import sys
import weakref
from collections import Counter
from typing import Any

from uplift_nb._core.source import Source, innermost, user_stack
from uplift_nb._frameworks.keras_versions import method_cell
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# One helper may compile the few models of a GAN. Beyond these, it is called in a loop.
MOST_MODELS = 4
_IMAGE_MODULES = ("keras.src.legacy.preprocessing.image", "tf_keras.src.preprocessing.image")

_lines: dict[int, Source] = {}  # by the object's id, since a user's class may not be hashable


def origin_of(value: Any) -> Source:
    return _lines.get(id(value), Source())


def install(session: Session, patches: Patches, keras: Any) -> None:
    compiles = Counter[Source]()

    def compiled(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        was_compiled, line = id(args[0]) in _lines, _note(args[0])
        compiles[line] += 1
        if was_compiled or compiles[line] > MOST_MODELS:
            events.recompiles.append(line)

    def made(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        _note(args[0])

    patches.wrap(method_cell(keras, "compile"), "cell_contents", observer(session, compiled))
    # The iterators of `ImageDataGenerator` are the loaders whose class is not the user's.
    for module in filter(None, map(sys.modules.get, _IMAGE_MODULES)):
        if module.__name__.startswith(keras.__name__):
            patches.wrap(module.Iterator, "__init__", observer(session, made))


def _note(value: Any) -> Source:
    if id(value) not in _lines:
        weakref.finalize(value, _lines.pop, id(value), None)
    line = _lines[id(value)] = innermost(user_stack())
    return line
