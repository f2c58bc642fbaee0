"""Hooks TensorFlow and Keras as soon as the user imports them, and never imports them first."""

import sys

from uplift_nb._core.imports import ImportWatcher
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.patching import Patches


def _hook_tensorflow(hub: Hub, patches: Patches) -> None:
    from uplift_nb._frameworks.tensorflow import hooks

    hooks.install(hub, patches)


def _hook_keras(hub: Hub, patches: Patches) -> None:
    from uplift_nb._frameworks.keras import hooks

    hooks.install(hub, patches, sys.modules["keras"])


def _hook_legacy_keras(hub: Hub, patches: Patches) -> None:
    from uplift_nb._frameworks.keras import hooks

    hooks.install_legacy(hub, patches, sys.modules["tf_keras"])


_HOOKS = {"tensorflow": _hook_tensorflow, "keras": _hook_keras, "tf_keras": _hook_legacy_keras}


class Attachment:
    """The installed hooks, and the wait for the libraries that are still missing."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._patches = Patches()
        self._imports = ImportWatcher(_HOOKS, self._hook)
        self._imports.start()

    def _hook(self, name: str) -> None:
        self._hub.faults.guard(f"{name} hooks", _HOOKS[name], self._hub, self._patches)

    def remove(self) -> None:
        self._imports.remove()
        self._patches.undo()
        self._hub.reset()
