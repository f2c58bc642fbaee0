"""Hooks each framework as soon as the user imports it, and never imports it first."""

from uplift_nb._core.imports import ImportWatcher
from uplift_nb._frameworks.registry import FRAMEWORKS
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.session import Session


class Attachment:
    """The installed hooks, and the wait for the libraries that are still missing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._patches = Patches()
        self._frameworks = {module: each for each in FRAMEWORKS for module in each.modules}
        self._imports = ImportWatcher(self._frameworks, self._hook)
        self._imports.start()

    def _hook(self, module: str) -> None:
        self._session.faults.guard(f"{module} hooks", self._install, module)

    def _install(self, module: str) -> None:
        self._frameworks[module].install(module, self._session, self._patches)
        self._session.frameworks[module] = self._frameworks[module]

    def remove(self) -> None:
        self._imports.remove()
        self._session.rest.end()
        self._patches.undo()
        self._session.reset()
