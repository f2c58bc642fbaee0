"""Experiments on how batches of any kind arrive: synthetic input, workers, and variants."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._core.risks import ask_about_workers
from uplift_nb._experiments.arms import BASELINE, Arm, Plan
from uplift_nb._experiments.conclusion import as_fast, fastest, named
from uplift_nb._experiments.purity.analysis import risk_of_threads
from uplift_nb._frameworks.lab import values as checked
from uplift_nb._frameworks.lab.backends import is_keras, tensorflow
from uplift_nb._frameworks.lab.bench import Bench, opened
from uplift_nb._frameworks.lab.choosing import checked_data
from uplift_nb._frameworks.lab.supply import Supply
from uplift_nb._frameworks.lab.trainers import StepTrainer

# Of arms that are about as fast, the cheaper one is recommended.
AS_GOOD = 0.93


def _synthetic_arm(bench: Bench) -> Arm:
    def supply() -> Supply:
        data, examples = bench.data.first.repeated()
        return Supply(lambda: data, examples)

    return bench.arm("synthetic", supply, note="your own first batches, repeated from memory.")


def synthetic_input(bench: Bench, values: Any) -> Plan:
    checked.none(values, "synthetic-input")
    no_model = StepTrainer()
    if bench.choice.tree is None:
        from uplift_nb._frameworks.lab.keras_data import batches_of

        no_model = StepTrainer(as_dataset=batches_of)
    alone = bench.arm("pipeline", trainer=no_model, note="the input alone, with no model.")
    alone.is_reference = True

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        model, pipeline = named(outcomes, "synthetic"), named(outcomes, "pipeline")
        if not model.high > 0:
            return None
        ceilings = (
            f"the model alone could take {units.number(model.examples_per_s)} examples/s, and "
            f"the pipeline alone gives {units.number(pipeline.examples_per_s)}"
        )
        if model.verdict == "faster" and model.speedup >= 1.1:
            return f"Input is the limit: from memory, training is {model.gain} as fast; {ceilings}."
        # A pipeline that needs an eighth of a step cannot cost more than that.
        if model.high < 1.15 or model.verdict == "faster" or pipeline.low > 8:
            return f"Input is not the limit: from memory, it is {model.gain} as fast; {ceilings}."
        return f"Cannot tell: from memory, training is {model.gain} as fast; {ceilings}."

    synthetic = _synthetic_arm(bench)
    arms = [bench.baseline(), synthetic, alone]
    return Plan(arms, conclude, needed=[synthetic], asides=["pipeline"])


def cheapest_of_the_fastest(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Arms come cheapest first."""
    best = fastest(outcomes)
    faster = [outcome for outcome in outcomes if outcome.verdict == "faster"]
    return best and next(o for o in faster if o.speedup >= AS_GOOD * best.speedup)


def in_parallel(bench: Bench, arms: Sequence[Arm], doubt: str | None) -> Plan:
    """`doubt` is a sentence, unless parallel calls are shown to keep the data."""

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        best = cheapest_of_the_fastest(outcomes)
        return " ".join(filter(None, [as_fast(best), doubt])) if best else None

    return Plan([bench.baseline(), *arms], conclude)


def workers_question(loader: Any) -> str | None:
    risk = risk_of_threads(loader.__getitem__)
    return ask_about_workers(type(loader).__name__, risk) if risk else None


def workers(bench: Bench, values: Any) -> Plan:
    """`parallelism`, for a `PyDataset`."""
    counts = (1, 2, 4, 8, 16) if values is None else checked.counts(values, "`workers`")
    loader: Any = bench.data
    arms = [
        bench.arm(f"workers {count}", functools.partial(loader.supply, count))
        for count in counts
        if values is not None or count != loader.workers
    ]
    question = workers_question(bench.choice.data)
    return in_parallel(bench, arms, question and f"{question} If not, it would change your data.")


def variants(bench: Bench, values: Any) -> Plan:
    if not isinstance(values, Mapping) or not values:
        raise UpliftError(
            '`variants` compares datasets of yours. Pass them as `values={"name": dataset, ...}`.'
        )
    names = [str(name) for name in values]
    if BASELINE in names or len(set(names)) < len(names):
        raise UpliftError(f"Each variant needs a name of its own, and not {BASELINE!r}.")
    for_fit = is_keras(bench.choice.model, "Model")
    found = {}
    for name, dataset in zip(names, values.values(), strict=True):
        try:
            found[name] = checked_data(dataset, for_fit=for_fit)
        except UpliftError as error:
            raise UpliftError(f"Variant {name!r}: {error}") from None
    for _, _, reached in found.values():
        bench.loan.include(reached)

    def arm(name: str, dataset: Any, tree: Any) -> Arm:
        def supply() -> Supply:
            data = opened(dataset, tree, bench.track)
            made = data.supply()
            bench.other_data.append(data)
            if abs(made.examples / bench.data.supply().examples - 1) > 0.2:
                result.note = "its batches are of another size, which changes what is learned."
            return made

        is_alike = tree and bench.choice.tree and _same_spec(dataset, bench.choice.data)
        result = bench.arm(name, supply, None if is_alike else bench.retraced())
        return result

    return Plan([bench.baseline(), *(arm(name, d, tree) for name, (d, tree, _) in found.items())])


def _same_spec(ours: Any, theirs: Any) -> bool:
    flatten = tensorflow().nest.flatten
    return bool(flatten(ours.element_spec) == flatten(theirs.element_spec))
