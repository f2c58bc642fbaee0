"""Stops the borrowed code before it changes anything outside the process, such as a file."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import frames_from, is_users_code
from uplift_nb._experiments import facts
from uplift_nb._recorder.patching import Function, Patches

Test = Callable[..., object]

ONLY_TRAINS = (
    "Pass a step that only trains, as `model=lambda batch: learn(*batch)`, and save or log in "
    "the loop around it."
)
_ONLY_READS = "Pass a dataset whose functions only read."
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Temporary files, and what a library does as it is imported, are nothing of the user's.
_EXEMPT = ("tempfile", "importlib._bootstrap")
_CHANGES = ("remove", "rmdir", "rename", "truncate", "link", "symlink")


def always(*_: Any, **__: Any) -> bool:
    return True


class SideEffectGuard:
    """`refusal` is kept, since the code may catch the error, or a framework may wrap it."""

    def __init__(self, step_codes: Iterable[CodeType]) -> None:
        self.refusal: str | None = None
        self._step_codes = set(step_codes)
        self._temporary: list[str] = []
        # By Python's audit event: what it means, and a test of its arguments.
        self._events: dict[str, tuple[str, Test]] = {
            "open": ("writes a file", _opens_to_write),
            "os.mkdir": ("makes a folder", lambda path, *_: not os.path.isdir(path)),
            **{f"os.{name}": ("changes a file", always) for name in _CHANGES},
            **{f"os.{name}": ("changes the environment", always) for name in ("putenv", "chdir")},
            # A loader may fetch its data or run a decoder. A step that does the like is reporting.
            "os.system": ("runs a program", self._is_in_step),
            "subprocess.Popen": ("runs a program", self._is_in_step),
            "socket.connect": ("uses the network", self._is_in_step),
            "sqlite3.connect": ("opens a database", self._is_in_step),
        }

    @contextmanager
    def installed(self) -> Iterator[Patches]:
        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in self._events and self._events[event][1](*args):
                self.check(self._events[event][0], args[0])

        with Patches() as patches:
            # These raise no audit event.
            self.block(patches, os, "read write", "uses a stream", _is_called_by_user)
            if h5py := sys.modules.get("h5py"):
                self.block(patches, h5py.File, "__init__", "writes a file", _has_writing_mode)
            if cv2 := sys.modules.get("cv2"):
                self.block(patches, cv2, "imwrite", "writes a file")
            try:
                _audit_hook().__setstate__((audit, (), {}, None))
                yield patches
            finally:
                _audit_hook().__setstate__(({}.get, (), {}, None))

    def refuse(self, what: str, *, is_step: bool = True) -> NoReturn:
        who, instead = ("step", ONLY_TRAINS) if is_step else ("dataset", _ONLY_READS)
        self.refusal = self.refusal or f"The {who} {what}, which could not be undone. {instead}"
        raise UpliftError(self.refusal)

    def block(
        self, patches: Patches, owner: Any, names: str, what: str, test: Test = always
    ) -> None:
        def guarded(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if test(*args, **kwargs):
                    self.check(what, args[0] if args else None)
                return original(*args, **kwargs)

            return wrapper

        for name in names.split():
            patches.wrap(owner, name, guarded)

    def check(self, what: str, target: Any = None) -> None:
        """Refuses if the borrowed code is what this thread is running."""
        path = os.fsdecode(target) if isinstance(target, str | bytes | os.PathLike) else ""
        if path.startswith((*self._temporary, os.devnull)):
            return
        culprit = None
        for frame in frames_from(sys._getframe(1)):
            module = str(frame.f_globals.get("__name__"))
            if culprit is None and (module in _EXEMPT or _is_compiler(module)):
                self._temporary += [path] if module == "tempfile" and _is_new(path) else []
                return
            if culprit and _calls_borrowed_code(module):
                named = f" (`{os.path.basename(path)}`)" if path else ""
                self.refuse(f"{what}{named} in `{culprit.co_name}`", is_step=self._is_in_step())
            culprit = culprit or (frame.f_code if _is_borrowed(frame, module) else None)

    def _is_in_step(self, *_: Any) -> bool:
        return any(frame.f_code in self._step_codes for frame in frames_from(sys._getframe()))


@functools.cache
def _audit_hook() -> Any:
    """Python cannot remove such a hook. Between experiments, it calls a no-op written in C."""
    hook: Any = functools.partial({}.get)
    sys.addaudithook(hook)
    return hook


def _opens_to_write(path: Any, mode: Any, flags: int) -> bool:
    return not isinstance(path, int) and bool(flags & _WRITING_FLAGS)


def _has_writing_mode(file: Any, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> bool:
    return mode != "r"


def _is_called_by_user(*_: Any) -> bool:
    return is_users_code(sys._getframe(2).f_code)


def _is_new(path: str) -> bool:
    return bool(path) and not os.path.exists(path)


def _is_compiler(module: str) -> bool:
    return any(module.startswith(each.compilers) for each in facts.FRAMEWORKS)


def _calls_borrowed_code(module: str) -> bool:
    is_frameworks = any(module.startswith(each.callers) for each in facts.FRAMEWORKS)
    return is_frameworks or facts.is_experiment_module(module)


def _is_borrowed(frame: FrameType, module: str) -> bool:
    """The user's own code, or a framework's loader, which can be told to save what it makes."""
    return is_users_code(frame.f_code) or any(
        frame.f_code.co_name in each.loader_functions and module.startswith(each.packages)
        for each in facts.FRAMEWORKS
    )
