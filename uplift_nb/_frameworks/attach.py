"""Hooks each framework as soon as the user imports it, and never imports it first."""

from uplift_nb._core.imports import ImportWatcher
from uplift_nb._frameworks.registry import FRAMEWORKS
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.patching import Patches


class Attachment:
    """The installed hooks, and the wait for the libraries that are still missing."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._patches = Patches()
        self._frameworks = {module: each for each in FRAMEWORKS for module in each.modules}
        self._imports = ImportWatcher(self._frameworks, self._hook)
        self._imports.start()

    def _hook(self, module: str) -> None:
        self._hub.faults.guard(f"{module} hooks", self._install, module)

    def _install(self, module: str) -> None:
        self._frameworks[module].install(module, self._hub, self._patches)
        self._hub.frameworks[module] = self._frameworks[module]

    def remove(self) -> None:
        self._imports.remove()
        self._patches.undo()
        self._hub.reset()
