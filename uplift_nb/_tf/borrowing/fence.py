"""Stops the borrowed code before it changes anything outside the process, such as a file."""

import builtins
import io
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NoReturn

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import frames_from, is_users_code
from uplift_nb._tf.patching import Function, Patches

Test = Callable[..., object]

ONLY_TRAINS = (
    "Pass a step that only trains, as `model=lambda batch: learn(*batch)`, and save or log in "
    "the loop around it."
)
_ONLY_READS = "Pass a dataset whose functions only read."
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Temporary files, and what a library does as it is imported, are nothing of the user's.
_EXEMPT = ("tempfile", "importlib._bootstrap")
_CALLERS = ("uplift_nb._tf.lab.", "tensorflow.python.ops.script_ops")


class Fence:
    """`refusal` is kept, since the code may catch the error, or TensorFlow may wrap it."""

    def __init__(self, step_codes: Iterable[CodeType]) -> None:
        self.refusal: str | None = None
        self._step_codes = set(step_codes)
        self._temporary: list[str] = []

    def refuse(self, what: str, *, is_step: bool = True) -> NoReturn:
        who, instead = ("step", ONLY_TRAINS) if is_step else ("dataset", _ONLY_READS)
        self.refusal = self.refusal or f"The {who} {what}, which could not be undone. {instead}"
        raise UpliftError(self.refusal)

    def install(self, patches: Patches) -> None:
        def opens_to_write(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> bool:
            return not isinstance(file, int) and not set(str(mode)).isdisjoint("wax+")

        def block(owner: Any, names: str, what: str, test: Test = lambda *_, **__: True) -> None:
            self.block(patches, owner, names, what, test)

        block(builtins, "open", "writes a file", opens_to_write)
        block(io, "open", "writes a file", opens_to_write)
        block(os, "open", "writes a file", lambda path, flags, *_, **__: flags & _WRITING_FLAGS)
        block(os, "remove unlink rmdir rename replace truncate link symlink", "changes a file")
        block(os, "mkdir", "makes a folder", lambda path, *_, **__: not os.path.isdir(path))
        block(os, "putenv unsetenv chdir", "changes the process's environment")
        block(os, "read write", "uses a stream", lambda *_: is_users_code(sys._getframe(2).f_code))
        # A loader may fetch its data or run a decoder. A step that does the like is reporting.
        block(os, "system", "runs a program", self._is_in_step)
        block(subprocess.Popen, "__init__", "runs a program", self._is_in_step)
        block(socket, "getaddrinfo", "uses the network", self._is_in_step)
        if sqlite := sys.modules.get("sqlite3"):
            block(sqlite, "connect", "opens a database", self._is_in_step)
        if h5py := sys.modules.get("h5py"):
            block(
                h5py.File, "__init__", "writes a file", lambda _, *a, **k: opens_to_write(*a, **k)
            )
        if cv2 := sys.modules.get("cv2"):
            block(cv2, "imwrite", "writes a file")

    def block(self, patches: Patches, owner: Any, names: str, what: str, test: Test) -> None:
        def fenced(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if test(*args, **kwargs):
                    self.check(what, args[0] if args else None)
                return original(*args, **kwargs)

            return wrapper

        for name in names.split():
            patches.wrap(owner, name, fenced)

    def check(self, what: str, target: Any = None) -> None:
        """Refuses if the borrowed code is what this thread is running."""
        path = os.fsdecode(target) if isinstance(target, str | bytes | os.PathLike) else ""
        if path.startswith((*self._temporary, os.devnull)):
            return
        culprit = None
        for frame in frames_from(sys._getframe(1)):
            module = str(frame.f_globals.get("__name__"))
            if culprit is None and module in _EXEMPT:
                self._temporary += [path] if module == "tempfile" and _is_new(path) else []
                return
            if culprit and module.startswith(_CALLERS):
                named = f" (`{os.path.basename(path)}`)" if path else ""
                self.refuse(f"{what}{named} in `{culprit.co_name}`", is_step=self._is_in_step())
            culprit = culprit or (frame.f_code if _is_borrowed(frame, module) else None)

    def _is_in_step(self, *_: Any, **__: Any) -> bool:
        return any(frame.f_code in self._step_codes for frame in frames_from(sys._getframe()))


def _is_new(path: str) -> bool:
    return bool(path) and not os.path.exists(path)


def _is_borrowed(frame: FrameType, module: str) -> bool:
    """The user's own code, or one of Keras's loaders, which can be told to save what it makes."""
    is_loader = frame.f_code.co_name == "__getitem__" and module.startswith(("keras", "tf_keras"))
    return is_loader or is_users_code(frame.f_code)
