"""Runs an experiment or a tuning from its request to its result."""

import importlib
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from math import inf
from numbers import Real
from types import SimpleNamespace
from typing import Any

from uplift_nb._api import front_end, process, suggestions
from uplift_nb._api.progress import Progress, Show
from uplift_nb._api.whole_run import gain_of_run
from uplift_nb._core import findings
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._experiments import conclusion, interrupts, recorded
from uplift_nb._experiments.arms import Budget, Context, StopRule
from uplift_nb._experiments.errors import training_failed
from uplift_nb._experiments.harness import Harness, borrow
from uplift_nb._experiments.job import Job
from uplift_nb._experiments.purity.outside import name_of
from uplift_nb._experiments.rounds import compare
from uplift_nb._experiments.tuning import FIRST_EPOCH, TUNED, UNCHANGED, Tuned, check_room
from uplift_nb._frameworks import borrowing, catalogue
from uplift_nb._recorder.assemble import assemble
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.view import Card

# The part of the budget that is kept for closing the last turn and putting everything back.
RESERVE, LONGEST_RESERVE_S = 0.08, 2.5

# A baseline trains for this part of its budget, and goes on for this many steps at least.
BASELINE_SHARE, BASELINE_STEPS = 0.4, 24

_one_at_a_time = threading.Lock()
findings.arguments_for = suggestions.arguments_for


def experiment(
    name: str, model: Any, dataset: Any, values: Any, budget_s: float, show: Show | None = None
) -> Comparison:
    needs_model = any(each.needs_model for each in catalogue.find(name))
    with open_harness(name, model, dataset, budget_s, show, needs_model=needs_model) as harness:
        plan = catalogue.make_plan(name, harness, values)
        outcomes = compare(plan, harness.context)
    title = f"Experiment: {name}"
    notes = [*plan.notes, *harness.notes()]
    if doubt := doubt_of(harness, outcomes):
        return _withhold_verdicts(title, doubt, outcomes, notes)
    if harness.run and process.session.last_job:
        # Trials are saved with the run, and a failed arm's note may quote the user's data.
        arms = tuple(replace(outcome, note="") for outcome in outcomes[1:])
        process.session.last_job.log.trials.append(Trial(name, arms, values is None))
    summary = plan.conclude(outcomes) or conclusion.general(outcomes)
    gains = [outcome for outcome in outcomes if outcome.name not in plan.not_gains]
    best = plan.choose([arm for arm in gains if not arm.is_reference])
    cold = next((o for o in outcomes if best and o.name == plan.colds.get(best.name)), None)
    if whole := gain_of_run(harness, best, [name], cold):
        lead = f"With `{whole.arm}`, your whole run would be {whole.pace}."
        summary = f"{lead}\nSteps alone: {summary}"
    headline = Card(title, summary)
    return Comparison(conclusion.tone_of(gains), headline, outcomes, notes, _whole_gain=whole)


def tune(
    model: Any,
    dataset: Any,
    budget_s: float,
    namespace: Mapping[str, Any],
    pure: Any = (),
    show: Show | None = None,
) -> Tuning:
    pure = _vouched_for(pure, namespace)
    with open_harness("tune", model, dataset, budget_s, show, pure) as harness:
        tuned: Tuned = catalogue.choose("tune", harness.job)(harness, pure, namespace)
        tuned = check_room(tuned, harness)
    original = harness.job.data.value
    notes = [*tuned.notes, *harness.notes()]
    if doubt := doubt_of(harness, tuned.outcomes):
        comparison = _withhold_verdicts("Cannot tell", doubt, tuned.outcomes, notes)
        return Tuning(dataset=original, code=UNCHANGED, comparison=comparison)
    arms = {outcome.name: outcome for outcome in tuned.outcomes if tuned.tone == "gain"}
    whole = gain_of_run(harness, arms.get(TUNED), ["tune"], arms.get(FIRST_EPOCH))
    title, summary = tuned.title, tuned.summary
    if whole:
        title = f"Tuned: the whole run is {whole.pace}"
        title = title if whole.saving_s > 0 else "Tuned, but only a longer run would gain"
        summary = f"In the steps alone, {summary[0].lower()}{summary[1:]}"
    comparison = Comparison(
        tuned.tone,
        Card(title, summary, _fix_in_code(harness.run) if tuned.tone == "problem" else ""),
        tuned.outcomes,
        notes,
        _question=tuned.question,
        _whole_gain=whole,
    )
    dataset = original if tuned.dataset is None else tuned.dataset
    tuning = Tuning(dataset=dataset, code=tuned.code, comparison=comparison, _fix=tuned.fix)
    if harness.run:
        process.keep_result("tune", tuning.comparison, tuned.fix)
    return tuning


def _fix_in_code(run: Run | None) -> str:
    """For slow input that no setting mends."""
    if run is None:
        return "Train with the kit watching, and its verdict names the code that takes the time."
    found = (each for each in judge([run]).findings if each.cause == "input")
    return next((each.fix for each in found if each.id != "no-prefetch"), "")


def _vouched_for(pure: Any, namespace: Mapping[str, Any]) -> list[Any]:
    """Functions, and names. A name also stands for what it means where `tune` was called."""
    is_one = isinstance(pure, str) or not isinstance(pure, Iterable | None)
    found: list[Any] = []
    for entry in [pure] if is_one else pure or ():
        if isinstance(entry, str):
            for name in filter(None, map(str.strip, entry.split(","))):
                try:
                    meant = operator.attrgetter(name)(SimpleNamespace(**namespace))
                except AttributeError:
                    meant = None
                found += [meant, name_of(meant)] if callable(meant) else [name]
        elif callable(entry):
            found.append(entry)
        else:
            raise UpliftError(f"pure takes functions or their names, not {type(entry).__name__}.")
    return found


def choose_job(model: Any, dataset: Any) -> Job:
    """Raises what an experiment would raise before it began."""
    return borrowing.choose_job(model, dataset, process.session.last_job)


def baseline(model: Any, dataset: Any, budget_s: float, show: Show | None) -> tuple[Run, ...]:
    """Records some training of the borrowed model."""
    with process.hooks(), open_harness("baseline", model, dataset, budget_s, show) as harness:
        return record_training(harness, BASELINE_SHARE * budget_s)


def record_training(harness: Harness, seconds: float) -> tuple[Run, ...]:
    """The hooks have to be in place."""
    budget = harness.context.budget
    batches = harness.data.for_recording()

    def must_stop() -> bool:
        harness.context.announce("training")
        return not budget.left_s

    # Compiling may take any time, and is no reason to end without a step.
    try:
        harness.trainer.run(batches, StopRule(0, 1))
        budget = Budget(max(budget.left_s, seconds))
        with process.recorded_apart() as runs:
            if harness.job.model.kind == "step":
                # A loop does not say that it has ended, and its iterator is about to be closed.
                batches = replace(batches, inspect=lambda _: runs.stop(None))
            harness.trainer.run(batches, StopRule(seconds, BASELINE_STEPS, must_stop))
    except Exception as error:
        raise training_failed(error) from error
    return runs.snapshot()


def _withhold_verdicts(
    title: str, why: str, outcomes: Sequence[Outcome], notes: Sequence[str]
) -> Comparison:
    """The figures stand, and no arm gets a verdict."""
    outcomes = [
        outcome
        if outcome.verdict in ("baseline", "failed")
        else replace(outcome, verdict="inconclusive")
        for outcome in outcomes
    ]
    return Comparison("unknown", Card(title, why), outcomes, notes)


def doubt_of(harness: Harness, outcomes: Sequence[Outcome]) -> str | None:
    # The first fill of a large shuffle buffer is warm-up in a recording, and not in a miniature.
    with_warmup = harness.data.times_whole_epochs
    return (
        recorded.mismatch(harness.run, outcomes[0], with_warmup=with_warmup)
        if harness.run
        else None
    )


@contextmanager
def open_harness(
    title: str,
    model: Any,
    dataset: Any,
    budget_s: float,
    show: Show | None,
    pure: Sequence[Any] = (),
    *,
    needs_model: bool = True,
) -> Iterator[Harness]:
    if isinstance(budget_s, bool) or not isinstance(budget_s, Real) or not 0 < budget_s < inf:
        raise UpliftError(f"budget_s must be a number of seconds above 0, not {budget_s!r}.")
    budget = Budget(budget_s - min(RESERVE * budget_s, LONGEST_RESERVE_S))
    importlib.import_module("scipy.stats")  # now, and not when the budget has run out
    from uplift_nb._samplers.meter import MachineMeter

    if not _one_at_a_time.acquire(blocking=False):
        raise UpliftError("Another experiment is running, and has borrowed the model. Let it end.")
    try:
        with (
            interrupts.deferred(),
            front_end.without_other_cells(),
            process.session.suspended(),
            closing(Progress(title, budget, show)) as progress,
            closing(MachineMeter()) as meter,
        ):

            def announce(activity: str) -> None:
                interrupts.check()
                progress.show(activity)

            last_job = process.session.last_job
            job = borrowing.choose_job(model, dataset, last_job, needs_model=needs_model, pure=pure)
            run = assemble(last_job.log, 0.0) if last_job and job.same_data else None
            context = Context(budget, meter, announce, recorded.steps_to_time(run))
            announce("saving the model's state")
            with borrow(job, run, context) as harness:
                yield harness
    finally:
        _one_at_a_time.release()
