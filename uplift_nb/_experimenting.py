"""Runs an experiment or a tuning from its request to its result."""

import difflib
import importlib.util
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

from uplift_nb import _process
from uplift_nb._core.comparison import Comparison, Tuning
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import EXPERIMENTS, Outcome, Trial
from uplift_nb._experiments import conclusion, interrupts, recorded
from uplift_nb._experiments.arms import Budget, Pace
from uplift_nb._experiments.race import Track, compare, training_failed
from uplift_nb._progress import Progress, Show
from uplift_nb._recorder.assemble import assemble
from uplift_nb._render.view import Card
from uplift_nb._tf.lab.backends import is_keras

if TYPE_CHECKING:
    from uplift_nb._tf.lab.bench import Bench
    from uplift_nb._tf.lab.choosing import Choice

# The part of the budget that is kept for closing the last turn and putting everything back.
RESERVE, LONGEST_RESERVE_S = 0.08, 2.5

# A baseline trains for this part of its budget, and goes on for this many steps at least.
BASELINE_SHARE, BASELINE_STEPS = 0.4, 24

_one_at_a_time = threading.Lock()


def experiment(
    name: str, model: Any, dataset: Any, values: Any, budget_s: float, show: Show | None = None
) -> Comparison:
    if name not in EXPERIMENTS:
        close = difflib.get_close_matches(str(name), EXPERIMENTS, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UpliftError(
            f"There is no experiment {name!r}.{hint} They are: {', '.join(EXPERIMENTS)}."
        )
    with open_bench(name, model, dataset, budget_s, show) as bench:
        from uplift_nb._tf.lab.catalogue import plan as plan_of

        plan = plan_of(name, bench, values)
        outcomes = compare(plan, bench.track)
    title = f"Experiment: {name}"
    notes = [*plan.notes, *bench.notes()]
    notes += recorded.left_out(bench.run) if bench.run and name != "callbacks" else []
    if doubt := _doubt(bench, outcomes):
        return conclusion.withheld(title, doubt, outcomes, notes)
    if bench.run and _process.hub.subject:
        # Trials are saved with the run, and a failed arm's note may quote the user's data.
        arms = tuple(replace(outcome, note="") for outcome in outcomes[1:])
        _process.hub.subject.log.trials.append(Trial(name, arms, values is None))
    summary = plan.conclude(outcomes) or conclusion.general(outcomes)
    tone = conclusion.tone_of([o for o in outcomes if o.name not in plan.asides])
    return Comparison(tone, Card(title, summary), outcomes, notes)


def tune(
    model: Any,
    dataset: Any,
    budget_s: float,
    namespace: Mapping[str, Any],
    show: Show | None = None,
) -> Tuning:
    with open_bench("tune", model, dataset, budget_s, show) as bench:
        bench.require_pipeline("`tune`")
        from uplift_nb._tf.tuning import code, tuner

        tuned = tuner.tune(bench)
    original = bench.choice.data
    notes = [*tuned.notes, *bench.notes(), *(recorded.left_out(bench.run) if bench.run else [])]
    if doubt := _doubt(bench, tuned.outcomes):
        comparison = conclusion.withheld("Cannot tell", doubt, tuned.outcomes, notes)
        return Tuning(dataset=original, code=code.UNCHANGED, comparison=comparison)
    comparison = Comparison(tuned.tone, Card(tuned.title, tuned.summary), tuned.outcomes, notes)
    if tuned.tree is None:
        return Tuning(dataset=original, code=code.UNCHANGED, comparison=comparison)
    text = code.write(tuned.tree, original, namespace)
    return Tuning(dataset=tuned.dataset, code=text, comparison=comparison)


def chosen(model: Any, dataset: Any, *, needs_model: bool = True) -> "Choice":
    """Raises what an experiment would raise before it began."""
    from uplift_nb._tf.lab.choosing import choose

    return choose(model, dataset, _process.hub.subject, needs_model=needs_model)


def baseline(model: Any, dataset: Any, budget_s: float, show: Show | None) -> tuple[Run, ...]:
    """Records some training of the borrowed model."""
    with _process.hooks(), open_bench("baseline", model, dataset, budget_s, show) as bench:
        return recorded_on(bench, BASELINE_SHARE * budget_s)


def recorded_on(bench: "Bench", seconds: float) -> tuple[Run, ...]:
    """The hooks have to be in place."""
    budget = bench.track.budget
    supply = bench.data.supply()
    if tree := bench.choice.tree:  # as one run, however short a pass is
        supply = bench.pipeline.supply(tree.then("repeat"), is_rotated=False)

    def must_stop() -> bool:
        bench.track.announce("training")
        return not budget.left_s

    # Compiling may take any time, and is no reason to end without a step.
    try:
        bench.trainer.run(supply, Pace(0, 1))
        budget = Budget(max(budget.left_s, seconds))
        with _process.recorded_apart() as runs:
            if not is_keras(bench.choice.model, "Model"):
                # A loop does not say that it has ended, and its iterator is about to be closed.
                supply = replace(supply, inspect=lambda _: runs.stop(None))
            bench.trainer.run(supply, Pace(seconds, BASELINE_STEPS, must_stop))
    except Exception as error:
        raise training_failed(error) from error
    return runs.snapshot()


def rebatched(model: Any, dataset: Any, size: int, namespace: Mapping[str, Any]) -> tuple[Any, str]:
    """The pipeline with batches of another size, and its code."""
    from uplift_nb._tf.pipeline.building import build
    from uplift_nb._tf.pipeline.reading import read
    from uplift_nb._tf.pipeline.rewrites import batching
    from uplift_nb._tf.tuning import code

    original = chosen(model, dataset).data
    tree = batching(read(original), size)
    return build(tree), code.write(tree, original, namespace)


def _doubt(bench: "Bench", outcomes: Sequence[Outcome]) -> str | None:
    # The first fill of a large shuffle buffer is warm-up in a recording, and not in a miniature.
    with_warmup = getattr(bench.data, "has_miniature", False)
    return recorded.mismatch(bench.run, outcomes[0], with_warmup=with_warmup) if bench.run else None


@contextmanager
def open_bench(
    title: str, model: Any, dataset: Any, budget_s: float, show: Show | None
) -> Iterator["Bench"]:
    if isinstance(budget_s, bool) or not isinstance(budget_s, Real) or not 0 < budget_s < inf:
        raise UpliftError(f"budget_s must be a number of seconds above 0, not {budget_s!r}.")
    budget = Budget(budget_s - min(RESERVE * budget_s, LONGEST_RESERVE_S))
    if not any(map(importlib.util.find_spec, ("tensorflow", "jax"))):
        raise UpliftError(
            "Experiments need TensorFlow, or Keras on JAX. For the first: pip install tensorflow"
        )
    importlib.import_module("scipy.stats")  # now, and not when the budget has run out
    from uplift_nb._samplers.meter import MachineMeter
    from uplift_nb._tf.lab.bench import borrowed

    if not _one_at_a_time.acquire(blocking=False):
        raise UpliftError("Another experiment is running, and has borrowed the model. Let it end.")
    try:
        with (
            interrupts.held(),
            _process.hub.suspended(),
            closing(Progress(title, budget, show)) as progress,
            closing(MachineMeter()) as meter,
        ):

            def announce(activity: str) -> None:
                interrupts.check()
                progress.show(activity)

            subject = _process.hub.subject
            choice = chosen(model, dataset, needs_model=title != "read-vs-decode")
            run = assemble(subject.log, 0.0) if subject and choice.same_data else None
            track = Track(budget, meter, announce, recorded.steps_for_a_turn(run))
            announce("saving the model's state")
            with borrowed(choice, subject, run, track) as bench:
                yield bench
    finally:
        _one_at_a_time.release()
