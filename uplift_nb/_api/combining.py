"""Measures several changes at once, against the job as it stands."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from uplift_nb._api import experimenting, process
from uplift_nb._api.progress import Show
from uplift_nb._api.whole_run import gain_of_run
from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments import conclusion
from uplift_nb._experiments.arms import Arm, Plan
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.rounds import compare
from uplift_nb._experiments.trainer import Trainer
from uplift_nb._frameworks import catalogue
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.view import Card

TITLE, FIXED = "before and after", "fixed"
REBATCH_S = 10.0
# Each builds on those before it. Callbacks also set the baseline, and the arm of a compiled step
# restores state around each turn, which only the last arm can do.
_ORDER = (
    *("callbacks", "mixed-precision", "steps-per-execution", "parallelism", "batch-size"),
    *("xla", "graph"),
)


@dataclass
class _Stack(Harness):
    """Each arm that is made on it becomes the set-up that the next one changes."""

    batches: Callable[[], Batches] | None = None
    baseline_trainer: Trainer | None = None

    def baseline(self, trainer: Trainer | None = None) -> Arm:
        self.baseline_trainer = trainer
        return super().arm("unused")

    def arm(
        self,
        name: str,
        batches: Callable[[], Batches] | None = None,
        trainer: Trainer | None = None,
        note: str = "",
    ) -> Arm:
        self.batches, self.trainer = batches or self.batches, trainer or self.trainer
        return super().arm(name, self.batches, self.trainer, note)


H = TypeVar("H", bound=Harness)


def experiment_on(
    tuned: Any, name: str, model: Any, dataset: Any, budget_s: float, show: Show | None
) -> Comparison:
    """An experiment in which all arms have the tuned data, since slow input would hide its gain."""
    with experimenting.open_harness(name, model, dataset, budget_s, show) as harness:
        plan = catalogue.make_plan(name, _copy(harness, Harness, tuned), None)
        outcomes = compare(plan, harness.context)
    headline = Card(name, plan.conclude(outcomes) or conclusion.general(outcomes))
    notes = [*plan.notes, "This ran on the faster data that was found before."]
    return Comparison(conclusion.tone_of(outcomes), headline, outcomes, notes)


def measure_together(
    model: Any,
    dataset: Any,
    settings: Mapping[str, list[Any]],
    budget_s: float,
    show: Show | None,
    *,
    tuned: Any = None,
    first_epoch: Outcome | None = None,
) -> Comparison:
    """`settings` has the `values` of each experiment, whose last arm is the one to take.

    `tuned` stands in for the dataset, and `first_epoch` was measured as its cache filled.
    """
    with experimenting.open_harness(TITLE, model, dataset, budget_s, show) as harness:
        stack, baseline, notes = _copy(harness, _Stack, tuned), harness.baseline(), list[str]()
        arm = stack.arm(FIXED)
        for name in sorted(settings, key=_ORDER.index):
            if name == "batch-size":  # a sweep has shown that it fits, so it needs no new one
                resized = functools.partial(stack.data.resized, *settings[name])
                arm = stack.arm(FIXED, resized, stack.trainer.retraced())
                continue
            plan = catalogue.make_plan(name, stack, settings[name])
            arm, notes = plan.arms[-1], [*notes, *plan.notes]
            baseline = harness.baseline(stack.baseline_trainer) if name == "callbacks" else baseline
        outcomes = compare(Plan([baseline, Arm(FIXED, arm.run)]), harness.context)
    notes += harness.notes()
    if doubt := experimenting.doubt_of(harness, outcomes):
        unjudged = [outcomes[0], replace(outcomes[1], verdict="inconclusive")]
        return Comparison("unknown", Card(TITLE, doubt), unjudged, notes)
    whole = gain_of_run(harness, conclusion.fastest(outcomes), settings, first_epoch)
    is_settled = outcomes[1].verdict in ("faster", "same", "slower")
    summary = f"Training is {outcomes[1].pace}." if is_settled else conclusion.general(outcomes)
    headline = Card(TITLE, summary)
    tone = conclusion.tone_of(outcomes)
    if harness.run:
        fixes = units.listed(f"`{name}`" for name in ["tune"] * (tuned is not None) + [*settings])
        gain = f" The whole run is {whole.pace}." if whole else ""
        kept = Card("The wizard's fixes together", f"These are from {fixes}. {summary}{gain}")
        process.keep_result(TITLE, Comparison(tone, kept, outcomes, notes))
    return Comparison(tone, headline, outcomes, notes, _whole_gain=whole)


def rebatch(model: Any, dataset: Any, size: int, namespace: Mapping[str, Any]) -> tuple[Any, Fix]:
    """A tf.data pipeline with batches of another size, and that change to its source."""
    from uplift_nb._frameworks.tensorflow.experiments.tuning import tuner

    # Checking the change traces the user's functions again, which may touch their state.
    with experimenting.open_harness(
        "batch-size", model, dataset, REBATCH_S, lambda *_: None
    ) as harness:
        return tuner.rebatch(harness, size, namespace)


def _copy(harness: Harness, kind: type[H], tuned: Any) -> H:
    """With the tuned data in place of the job's, if there is any."""
    copy = kind(**{item.name: getattr(harness, item.name) for item in fields(harness)})
    copy.data = harness.data
    if tuned is not None:
        other = harness.job.borrow_data(tuned)
        harness.snapshot.include(other.reachable)
        copy.data = other.open(harness.context, harness.job.model.backend, None)
        harness.other_data.append(copy.data)
    return copy
