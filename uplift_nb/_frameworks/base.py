"""The one protocol behind which a framework stands."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from uplift_nb._core.hardware import Placement
from uplift_nb._core.heap import Heap
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._experiments.borrowing.snapshot import FrameworkState
from uplift_nb._experiments.facts import CodeFacts
from uplift_nb._experiments.job import Job, JobData, JobModel
from uplift_nb._experiments.trainer import Backend
from uplift_nb._frameworks.recorded_job import RecordedJob
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import Probes
from uplift_nb._recorder.session import Session

PASS_STEP = (
    "Write a function `step(batch)` that computes the loss and updates the weights, as the body of "
    "your loop does, and pass it: model=step"
)


class Experiment(NamedTuple):
    """Several may share a name, each for another kind of job."""

    name: str
    plan: str  # "module:function", which is imported on use and called as `plan(harness, values)`
    # What a job lacks for it, in words that follow its name.
    lack: Callable[[Job], str | None] = lambda job: None
    needs_model: bool = True


class Framework(Probes):
    """An adapter overrides what applies to it. Importing it must not import its framework."""

    name: str  # saved with a run
    experiments: Sequence[Experiment] = ()
    tuner: Experiment | None = None  # its function is called as `tune(harness, pure, namespace)`
    code_facts: CodeFacts | None = None
    own_profiler = ""  # where `profile` cannot look into its steps: a sentence on what can

    def install(self, module: str, session: Session, patches: Patches) -> None:
        """Hooks one of its `modules`, which the user has just imported."""

    def survey(self) -> Placement | str | None:
        """What it would train on, or why it cannot say. It must claim no accelerator."""
        return None

    # The rest is for experiments, and is asked only once the user has imported the framework.

    def borrow_model(self, model: Any, data: Any, recorded: RecordedJob | None) -> JobModel | None:
        """None unless it is one of this framework's models. `recorded` had the same data."""
        return None

    def backend_for(self, step: Reachable) -> Backend | None:
        """If this framework runs a step of the user's that can reach these objects."""
        return None

    def borrow_data(
        self,
        data: Any,
        recorded: RecordedJob | None,
        *,
        for_fit: bool,
        is_pure: Callable[[Any], bool],
    ) -> JobData | None:
        """None if it is not this framework's. It must not be read yet."""
        return None

    def obstacle_to_training(self, replayed: RecordedJob | None) -> str | None:
        """Why this process cannot train by itself. `replayed` is the run whose step it would be."""
        return None

    def save_state(self, heap: Heap) -> FrameworkState | None:
        """Saves its variables, from among all objects of the process."""
        return None

    def closing_input(self) -> AbstractContextManager[Sequence[Any]]:
        """Lists the iterators that are made inside it, and stops their work as it ends."""
        return nullcontext(())
