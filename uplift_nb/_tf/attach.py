"""Hooks TensorFlow and Keras as soon as the user imports them, and never imports them first."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from uplift_nb._recorder.hub import Hub
from uplift_nb._tf.patching import Patches


def _hook_tensorflow(hub: Hub, patches: Patches) -> None:
    from uplift_nb._tf import tensorflow_hooks

    tensorflow_hooks.install(hub, patches)


def _hook_keras(hub: Hub, patches: Patches) -> None:
    from uplift_nb._tf import keras_hooks

    keras_hooks.install(hub, patches, sys.modules["keras"])


def _hook_legacy_keras(hub: Hub, patches: Patches) -> None:
    from uplift_nb._tf import keras_hooks

    keras_hooks.install_legacy(hub, patches, sys.modules["tf_keras"])


_HOOKS = {"tensorflow": _hook_tensorflow, "keras": _hook_keras, "tf_keras": _hook_legacy_keras}


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, loaded: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded(self._spec.name)


class Attachment:
    """The installed hooks. It is also the import finder that waits for the missing libraries."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._patches = Patches()
        self._awaited = set(_HOOKS)
        self._finding = False
        sys.meta_path.insert(0, self)
        for name in _HOOKS:
            if sys.modules.get(name):
                self._loaded(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, name: str) -> None:
        if name in self._awaited:
            self._awaited.remove(name)
            self._hub.faults.guard(f"{name} hooks", _HOOKS[name], self._hub, self._patches)

    def remove(self) -> None:
        self._awaited.clear()
        with suppress(ValueError):
            sys.meta_path.remove(self)
        self._patches.undo()
        self._hub.reset()
