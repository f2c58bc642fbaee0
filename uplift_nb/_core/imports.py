"""Tells when the user has imported a module, and never imports it first."""

import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """Calls `imported` once for each of `names`, when none of them is half loaded any more."""

    def __init__(self, names: Iterable[str], imported: Callable[[str], None]) -> None:
        self._awaited = list(names)
        self._imported = imported
        self._is_finding = False
        self._loading = 0  # they may import each other

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._report()

    def remove(self) -> None:
        self._awaited.clear()
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._load)  # type: ignore[assignment]
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        if not self._loading:
            self._report()

    def _report(self) -> None:
        while name := next(filter(sys.modules.get, self._awaited), None):
            self._awaited.remove(name)
            self._imported(name)


class _Loader:
    """Stands in for a module's own loader, until the module runs."""

    def __init__(self, spec: ModuleSpec, load: Callable[[Any, ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._load(self._loader, module)
