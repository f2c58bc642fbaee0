"""Places in the user's code, and how to tell that code from libraries."""

import dis
import functools
import gc
import inspect
import os
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from uplift_nb._core.privacy import anonymise

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The example jobs play the part of a user's code.
_EXAMPLES = os.path.join(_PACKAGE, "_frontends", "example", "")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep
_LIBRARY = re.compile(r"[\\/](site|dist)-packages[\\/]|^<frozen |__autograph_generated_file")
# A comprehension goes by the name of the function that holds it, as it does from Python 3.12 on.
_COMPREHENSION = re.compile(r"(\.<locals>)?(\.?<(\w+comp|genexpr)>)+$")

# The objects that reading the top frames of all threads may make.
COLLECTION_MARGIN = 64

GIL_WAIT_S = 5e-4  # a stack sample that is this late has waited for the GIL

Stack = tuple[tuple[CodeType, int], ...]

# The adapters add theirs.
framework_modules: list[str] = []
# Set by the IPython extension: gives the cell number behind a code object's file name.
cell_number: Callable[[str], int | None] | None = None


@dataclass(frozen=True)
class Source:
    """A function or class, and where it stands. `file` is a path, or "cell 4" in a notebook."""

    function: str | None = None
    file: str | None = None
    line: int | None = None

    @property
    def name(self) -> str | None:
        """The function's name without the functions that enclose it."""
        return self.function and self.function.rpartition("<locals>.")[2]

    @property
    def place(self) -> str:
        if self.file is None:
            return ""
        return f"{os.path.basename(self.file)} line {self.line}"

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.name and f"`{self.name}`", self.place]))


@dataclass(slots=True)
class Frame:
    """Where a frame stood, under the same names. The frame itself would keep its locals alive."""

    f_code: CodeType
    f_lineno: int
    f_globals: dict[str, Any] = field(compare=False, repr=False)

    def __hash__(self) -> int:
        return hash((self.f_code.co_name, self.f_lineno))  # a code object hashes all of its code


AnyFrame = FrameType | Frame
Frames = Sequence[AnyFrame]  # innermost first


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith(_EXAMPLES):
        return True
    # A framework can be anywhere, as after `pip install --target`.
    files = (vars(sys.modules.get(name) or object).get("__file__") for name in framework_modules)
    homes = (_PACKAGE, _STANDARD_LIBRARY, *(f.removesuffix("__init__.py") for f in files if f))
    return not (filename.startswith(homes) or _LIBRARY.search(filename))


def is_generated(filename: str) -> bool:
    """Whether AutoGraph wrote it, from a function that it was tracing."""
    return "__autograph_generated_file" in filename


def is_users_code(code: CodeType) -> bool:
    """Libraries generate methods under the name "<string>", as `dataclass` does."""
    name = code.co_filename
    return is_generated(name) or (is_user_file(name) and name != "<string>")


def is_comprehension(name: str) -> bool:
    """Given a function's name, plain or qualified. A generator expression counts as one."""
    return name.endswith(("comp>", "<genexpr>"))


def module_of(value: Any) -> str:
    """Of a class or a function, or "" if it names none. Cython's function type has a descriptor."""
    module = getattr(value, "__module__", None)
    return module if isinstance(module, str) else ""


def package_of(frame: AnyFrame) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users_class(kind: type) -> bool:
    codes = (getattr(member, "__code__", None) for member in list(vars(kind).values()))
    is_written = any(isinstance(code, CodeType) and is_users_code(code) for code in codes)
    return is_written or is_users_module(sys.modules.get(module_of(kind)))


def is_users_module(module: Any) -> bool:
    names = getattr(module, "__dict__", {})
    path = names.get("__file__")
    return names.get("__name__") == "__main__" or (isinstance(path, str) and is_user_file(path))


def source_of(code: CodeType, line: int | None = None, function: str | None = None) -> Source:
    name = function or getattr(code, "co_qualname", code.co_name)
    return source_at(code.co_filename, line or code.co_firstlineno, name)


def source_at(filename: str, line: int, function: str) -> Source:
    cell = cell_number(filename) if cell_number else None
    function = _COMPREHENSION.sub("", function)
    return Source(
        None if not function or function.startswith(("<module>", "<cell line")) else function,
        anonymise(filename) if cell is None else f"cell {cell}",
        line,
    )


@functools.lru_cache(maxsize=256)
def globals_on_line(code: CodeType, line: int) -> list[str]:
    """A function in C leaves no frame, so only the names on its line can tell of it."""
    spans = [range(start, stop) for start, stop, number in code.co_lines() if number == line]
    return [
        each.argval
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and any(each.offset in s for s in spans)
    ]


def group_by_function(lines: Mapping[Source, float]) -> dict[Source, dict[Source, float]]:
    groups = defaultdict[Source, dict[Source, float]](dict)
    for line, amount in lines.items():
        groups[replace(line, line=None)][line] = amount
    return groups


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """The stack, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def read_stack(thread: int) -> Frames:
    """That of another thread, innermost first. It is empty once the thread has ended."""
    frames = _walk(_read_top_frames().get(thread))
    return [Frame(frame.f_code, frame.f_lineno or 0, frame.f_globals) for frame in frames]


def read_other_stacks(
    *besides: int, through: Callable[[str], bool] = is_user_file
) -> Iterator[Frames]:
    """Those of all threads but this one and the given ones that pass through such a file.

    A kernel has a dozen idle threads, and to place all their frames would double a look's cost.
    """
    skipped = {get_ident(), *besides}
    threads = [
        thread
        for thread, top in _read_top_frames().items()
        if thread not in skipped and any(through(f.f_code.co_filename) for f in _walk(top))
    ]
    yield from map(read_stack, threads)


def _read_top_frames() -> dict[int, FrameType]:
    _avoid_collection()
    return sys._current_frames()


def _walk(top: FrameType | None) -> Iterator[FrameType]:
    """`frames_from` for another thread. The caller may make one object for each frame."""
    for depth, frame in enumerate(frames_from(top)):
        if not depth % (COLLECTION_MARGIN // 4):
            _avoid_collection()
        yield frame


def _avoid_collection() -> None:
    """Collects now, if the collector is about to do so anyway.

    Up to Python 3.11, making a frame's object can start a collection. A finaliser may then let the
    frame's own thread run on, and Python goes on to read a frame that has been freed.
    """
    if sys.version_info < (3, 12) and gc.isenabled():
        threshold = gc.get_threshold()[0]
        if threshold and gc.get_count()[0] > threshold - COLLECTION_MARGIN:
            gc.collect(0)


def user_stack() -> Stack:
    """The user's code and lines on this thread's stack, innermost first."""
    return tuple(
        (frame.f_code, frame.f_lineno)
        for frame in frames_from(sys._getframe())
        if is_user_file(frame.f_code.co_filename)
    )


def read_locals(frame: FrameType) -> dict[str, Any]:
    """A comprehension's frame also has those of the function around it."""
    frames = [frame, *([frame.f_back] if is_comprehension(frame.f_code.co_name) else [])]
    variables: dict[str, Any] = {}
    for each in reversed(frames):
        if each and each.f_code.co_flags & inspect.CO_OPTIMIZED:
            snapshot = each.f_locals
            variables.update(snapshot)
            # Before Python 3.13 the frame keeps this dict, which would keep a step's tensors alive.
            if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
                snapshot.clear()
    return variables


def innermost(stack: Stack) -> Source:
    return source_of(*stack[0]) if stack else Source()


def hide_frame(error: BaseException) -> None:
    """Call before a bare `raise`, to leave the calling wrapper out of the user's traceback.

    Python 3.10 keeps the frame all the same.
    """
    if error.__traceback__ and error.__traceback__.tb_next:
        error.__traceback__ = error.__traceback__.tb_next
