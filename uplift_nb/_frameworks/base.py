"""The one protocol behind which a framework stands."""

from uplift_nb._core.cluster import Worker
from uplift_nb._core.hardware import Placement
from uplift_nb._recorder.hub import Hub
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import Probes


class Framework(Probes):
    """An adapter overrides what applies to it. Importing it must not import its framework."""

    name: str  # saved with a run

    def install(self, module: str, hub: Hub, patches: Patches) -> None:
        """Hooks one of its `modules`, which the user has just imported."""

    def survey(self) -> Placement | str | None:
        """What it would train on, or why it cannot say. It must claim no accelerator."""
        return None

    def read_worker(self) -> Worker | None:
        """This process's place in a cluster, from the environment alone."""
        return None
