"""The borrowed model and data, from which the plans make their arms."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._experiments.arms import BASELINE, Arm, Pace, Turn
from uplift_nb._experiments.race import Track, reason
from uplift_nb._frameworks.keras_versions import is_legacy
from uplift_nb._frameworks.lab.backends import backend, is_jax, is_keras, tensorflow
from uplift_nb._frameworks.lab.choosing import Choice
from uplift_nb._frameworks.lab.legacy_trainer import LegacyTrainer
from uplift_nb._frameworks.lab.loan import Loan
from uplift_nb._frameworks.lab.supply import UNSEEN, WARM, Data, Supply
from uplift_nb._frameworks.lab.trainers import KerasTrainer, StepTrainer, Trainer
from uplift_nb._frameworks.subject import Arrays, Subject, Workers

if TYPE_CHECKING:
    from uplift_nb._frameworks.lab.pipeline_data import PipelineData
    from uplift_nb._frameworks.tensorflow.tfdata.tree import Node


@dataclass
class Bench:
    choice: Choice
    trainer: Trainer
    track: Track
    loan: Loan
    run: Run | None  # the recorded run, if it had this model and this data
    _open_data: Callable[[], Data]
    other_data: list[Data] = field(default_factory=list)

    @functools.cached_property
    def data(self) -> Data:
        """Opening it reads a few batches, so a plan that refuses does so before."""
        self.track.announce("reading the first batches")
        failure = tensorflow().errors.OpError if tensorflow() else ()
        try:
            return self._open_data()
        except failure as error:
            raise UpliftError(f"The dataset fails when it is read: {reason(error)}") from error

    @property
    def pipeline(self) -> "PipelineData":
        """Only after `require_pipeline`."""
        return cast("PipelineData", self.data)

    def require_pipeline(self, purpose: str) -> None:
        if self.choice.tree is not None:
            return
        hint = (
            "Arrays in memory have none; `tf.data.Dataset.from_tensor_slices` makes one."
            if isinstance(self.choice.data, Arrays)
            else "For a PyDataset, the `parallelism` experiment tries more workers."
        )
        raise UpliftError(f"{purpose} needs a tf.data pipeline as its dataset. {hint}")

    def baseline(self, trainer: Trainer | None = None) -> Arm:
        return self.arm(BASELINE, trainer=trainer)

    def arm(
        self,
        name: str,
        supply: Callable[[], Supply] | None = None,
        trainer: Trainer | None = None,
        note: str = "",
    ) -> Arm:
        """The supply is made in the arm's first turn, so that its failure is the arm's alone."""
        made = functools.cache(supply or self.data.supply)

        def run(pace: Pace) -> Turn:
            return (trainer or self.trainer).run(made(), pace)

        return Arm(name, run, note)

    def retraced(self, **changes: Any) -> Trainer:
        """A trainer that leaves the traces of the user's model as they are."""
        if isinstance(self.trainer, KerasTrainer):
            changes["function"] = None
        return replace(self.trainer, **changes)

    def notes(self) -> list[str]:
        notes = [note for data in (self.data, *self.other_data) for note in data.notes()]
        notes = [note for note in notes if note != UNSEEN or WARM not in notes]
        return list(dict.fromkeys(notes))


@contextmanager
def borrowed(
    choice: Choice, subject: Subject | None, run: Run | None, track: Track
) -> Iterator[Bench]:
    model, uses_fit = choice.model, is_keras(choice.model, "Model")
    trainer: Trainer = StepTrainer(step=model)
    if uses_fit:
        class_weight = subject.class_weight if subject and choice.same_data else None
        recompiles = run and choice.same_model and sum(c.kind == "xla" for c in run.compiles) > 3
        function = None if recompiles else backend().own_function(model)
        kind = LegacyTrainer if is_legacy(model) else KerasTrainer
        trainer = kind(model=model, class_weight=class_weight, function=function)
    data_run = run if choice.same_data else None

    def open_data() -> Data:
        epoch = _epoch_length(subject, data_run) if subject and data_run else None
        workers = subject.workers if subject and choice.same_data else None
        return opened(choice.data, choice.tree, track, data_run, epoch, workers)

    frameworks = ["tensorflow"] * bool(tensorflow()) + ["jax"] * is_jax()
    with Loan(choice.step_reach, choice.data_reach, frameworks) as loan, warnings.catch_warnings():
        # Those about retracing, and about data that runs out, would be about our doing.
        warnings.simplefilter("ignore")
        yield Bench(
            choice, trainer, track, loan, data_run if choice.same_model else None, open_data
        )


def opened(
    data: Any,
    tree: "Node | None",
    track: Track,
    run: Run | None = None,
    epoch: int | None = None,
    workers: Workers | None = None,
) -> Data:
    """`run` is the recorded run on this data. A pipeline needs TensorFlow, and the rest Keras."""
    if tree is not None:
        from uplift_nb._frameworks.lab.pipeline_data import PipelineData

        return PipelineData(tree, track, run, epoch)
    from uplift_nb._frameworks.lab.keras_data import ArrayData, LoaderData

    batches_read = run.step_count if run else 0
    return ArrayData(data) if isinstance(data, Arrays) else LoaderData(data, batches_read, workers)


def _epoch_length(subject: Subject, run: Run) -> int | None:
    """Only where the first epoch is known to have reached the end of the data."""
    if not subject.has_whole_epochs or not run.steps.epoch.max(initial=0):
        return None
    return int((run.steps.epoch == 0).sum())


def with_device_peak(arm: Arm) -> Arm:
    """Adds the most memory that the framework held on an accelerator, if it tells."""
    run = arm.run

    def weighed(pace: Pace) -> Turn:
        backend().reset_device_peak()
        turn = run(pace)
        if (peak := backend().device_peak_bytes()) is not None:
            arm.extras["device_peak_bytes"] = peak
        return turn

    arm.run = weighed if backend().has_accelerator() else run
    return arm
