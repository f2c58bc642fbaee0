"""Runs a script the way `python SCRIPT` does."""

import builtins
import os
import pkgutil
import signal
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import FrozenImporter, SourceFileLoader
from pathlib import Path

from uplift_nb._core.errors import UpliftError


class Script:
    def __init__(self, name: str) -> None:
        try:
            self._text = Path(name).read_bytes()
        except OSError as error:
            raise UpliftError(f"cannot read the script {name}: {error.strerror}") from None
        self.stdout, self.stderr = sys.stdout, sys.stderr  # it may put others in their place
        self._name, self._path = name, os.path.abspath(name)
        self._folder = os.path.dirname(os.path.realpath(name))
        self._is_on_path = not getattr(sys.flags, "safe_path", False)
        own = {module.name for module in pkgutil.iter_modules([self._folder] * self._is_on_path)}
        # Its own modules that are named like the standard library's, such as statistics.py.
        self._namesakes = {
            name
            for name in own & sys.stdlib_module_names
            if name not in sys.builtin_module_names and not FrozenImporter.find_spec(name)
        }
        self._set_aside: dict[str, types.ModuleType] = {}

    def execute(self, arguments: list[str]) -> BaseException | None:
        """Returns the exception that ended it, without our own frame in its traceback.

        The script stays `__main__` afterwards, for the sake of its threads and exit handlers.
        """
        path = self._path
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        sys.argv = [self._name, *arguments]
        if self._is_on_path:
            sys.path[0] = self._folder
        self._swap_namesakes()
        try:
            exec(compile(self._text, path, "exec", dont_inherit=True), vars(main))
        except BaseException as error:
            return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        return None

    @contextmanager
    def standard_library_first(self) -> Iterator[None]:
        """For our own imports, which must neither get the script's modules nor displace them."""
        path = sys.path[:]
        sys.path.sort(key=lambda folder: folder == self._folder)
        self._swap_namesakes()
        try:
            yield
        finally:
            self._swap_namesakes()
            sys.path[:] = path

    def _swap_namesakes(self) -> None:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._namesakes]
        others, self._set_aside = self._set_aside, {name: sys.modules.pop(name) for name in names}
        sys.modules.update(others)


def wait_for_threads() -> KeyboardInterrupt | None:
    """As Python does when a script ends. Returns the interrupt that ended the wait, if one did."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt as interrupt:
        return interrupt
    return None


def exit_status(error: BaseException | None) -> int:
    """Prints what Python would have printed, and returns the status that it would have given."""
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None or isinstance(error.code, int):
        return error.code or 0
    print(error.code, file=sys.stderr)
    return 1
