"""The borrowed model and data, from which the plans make their arms."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from uplift_nb._core.measurements import Run
from uplift_nb._experiments.arms import BASELINE, Arm, Budget, Context, StopRule, Timing
from uplift_nb._experiments.batches import UNSEEN, WARM, Batches, Data
from uplift_nb._experiments.borrowing.snapshot import StateSnapshot
from uplift_nb._experiments.job import Job
from uplift_nb._experiments.recorded import batches_in_epoch, has_slow_starts
from uplift_nb._experiments.trainer import StepTrainer, Trainer

# Of the budget: for reading a generator through, to learn how long its epochs are.
COUNTING_SHARE = 0.1


@dataclass
class Harness:
    job: Job
    trainer: Trainer
    context: Context
    snapshot: StateSnapshot
    data_run: Run | None  # the recorded run, if it had this data
    other_data: list[Data] = field(default_factory=list)
    arms: list[Arm] = field(default_factory=list)

    @property
    def run(self) -> Run | None:
        """The recorded run, if it had this model and this data."""
        return self.data_run if self.job.same_model else None

    @functools.cached_property
    def data(self) -> Data:
        """Opening it reads a few batches, so a plan that refuses does so before."""
        self.context.announce("reading the first batches")
        return self.job.data.open(self.context, self.job.model.backend, self.data_run)

    def reader(self) -> Trainer:
        """A trainer with no model."""
        return StepTrainer(iterate=self.data.iterate, input_closers=self.job.input_closers)

    def baseline(self, trainer: Trainer | None = None) -> Arm:
        return self.arm(BASELINE, trainer=trainer)

    def synthetic(self) -> Arm:
        note = "your own first batches, repeated from memory."
        return self.arm("synthetic", self.data.first.repeated, note=note)

    def arm(
        self,
        name: str,
        batches: Callable[[], Batches] | None = None,
        trainer: Trainer | None = None,
        note: str = "",
    ) -> Arm:
        """`batches` is called in the arm's first turn, so that its failure is the arm's alone."""
        make = batches or self.data.batches
        made = functools.cache(lambda: self._in_epochs(make()))

        def run(rule: StopRule) -> Timing:
            return (trainer or self.trainer).run(made(), rule)

        self.arms.append(Arm(name, run, note))
        return self.arms[-1]

    def _in_epochs(self, batches: Batches) -> Batches:
        """Where it matters, each step bears its share of starting and ending an epoch."""
        if (
            batches.whole
            or batches.epoch
            or not (batches.ending_s or has_slow_starts(self.data_run))
        ):
            return batches
        return replace(batches, epoch=self._epoch_examples / batches.examples or None)

    @functools.cached_property
    def _epoch_examples(self) -> float:
        """Zero if that is unknown."""
        budget = Budget(COUNTING_SHARE * self.context.budget.left_s)
        length = batches_in_epoch(self.data_run) or self.data.find_length(budget)
        return (length or 0) * self.data.batches().examples

    def with_device_peak(self, arm: Arm) -> Arm:
        """Adds the most memory that the framework held on an accelerator, if it tells."""
        run, backend = arm.run, self.job.model.backend

        def measured(rule: StopRule) -> Timing:
            backend.reset_device_peak()
            timing = run(rule)
            if (peak := backend.device_peak_bytes()) is not None:
                arm.extras["device_peak_bytes"] = peak
            return timing

        arm.run = measured if backend.has_accelerator() else run
        return arm

    def notes(self) -> list[str]:
        notes = [note for data in (self.data, *self.other_data) for note in data.notes()]
        notes = [note for note in notes if note != UNSEEN or WARM not in notes]
        return list(dict.fromkeys(notes))


@contextmanager
def borrow(job: Job, data_run: Run | None, context: Context) -> Iterator[Harness]:
    """Whatever runs inside is undone as the block ends."""
    trainer = job.model.make_trainer(data_run if job.same_model else None)
    trainer = replace(trainer, backend=job.model.backend, input_closers=job.input_closers)
    snapshot = StateSnapshot(job.model.reachable, job.data.reachable, job.state_savers)
    with snapshot, warnings.catch_warnings():
        # Those about retracing, and about data that runs out, would be about our doing.
        warnings.simplefilter("ignore")
        harness = Harness(job, trainer, context, snapshot, data_run)
        try:
            yield harness
        finally:
            # An arm is part of a reference cycle. If that held the last reference to a DataLoader,
            # its workers would take seconds each to stop, whenever the collector came to it.
            for arm in harness.arms:
                del arm.run
