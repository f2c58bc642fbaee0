"""The adapter of Keras 3 and of `tf_keras`. Their backend's adapter sees the step itself."""

import os
import sys
from types import CodeType

from uplift_nb._frameworks.base import Framework
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import Role

_ROLES: dict[str, Role] = {"train_function": "step", "get_index": "worker", "__getitem__": "worker"}
_LAYER_FILE = os.path.join("layers", "layer.py")


class Keras(Framework):
    name = "Keras"
    modules = ("keras", "tf_keras")

    def install(self, module: str, hub: Hub, patches: Patches) -> None:
        from uplift_nb._frameworks.keras import hooks

        install = hooks.install if module == "keras" else hooks.install_legacy
        install(hub, patches, sys.modules[module])

    def role_of(self, code: CodeType) -> Role | None:
        if code.co_name == "__call__" and code.co_filename.endswith(_LAYER_FILE):
            return "model"
        return _ROLES.get(code.co_name)
