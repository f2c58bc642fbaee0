"""Experiments on how batches of any kind arrive: synthetic input, and variants."""

from collections.abc import Mapping, Sequence
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import BASELINE, Arm, NotRun, Plan
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.conclusion import MORE_TIME, as_fast, fastest, named
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.job import JobData

# Of arms that are about as fast, the cheaper one is recommended.
AS_GOOD = 0.93
# A buffer may take this part of the free memory.
BUFFER_SHARE = 0.5


def synthetic_input(harness: Harness, values: Any) -> Plan:
    checked.none(values, "synthetic-input")
    synthetic = harness.synthetic()
    alone = harness.arm("pipeline", None, harness.reader(), "the input alone, with no model.")
    alone.is_reference = True

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        model, pipeline = named(outcomes, "synthetic"), named(outcomes, "pipeline")
        if not model.high > 0:
            return None
        found = f"With batches that are already in memory, training is {model.pace}."
        if pipeline.examples_per_s > 0:
            found += (
                f" The model can train on {units.number(model.examples_per_s)} examples a second, "
                f"and the input can deliver {units.number(pipeline.examples_per_s)} a second."
            )
        if model.verdict == "faster" and model.speedup >= 1.1:
            return f"Input is the limit. {found}"
        # A pipeline that needs an eighth of a step cannot cost more than that.
        if model.high < 1.15 or model.verdict == "faster" or pipeline.low > 8:
            return f"Input is not the limit. {found}"
        return f"Cannot tell. {found} {MORE_TIME}"

    arms = [harness.baseline(), synthetic, alone]
    return Plan(arms, conclude, needed=[synthetic], not_gains=["pipeline"])


def cheapest_of_the_fastest(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Arms come cheapest first."""
    best = fastest(outcomes)
    faster = [outcome for outcome in outcomes if outcome.verdict == "faster"]
    return best and next(o for o in faster if o.speedup >= AS_GOOD * best.speedup)


def require_buffer(harness: Harness, needed_bytes: float) -> None:
    if needed_bytes > BUFFER_SHARE * (free := harness.context.meter.free_bytes()):
        raise NotRun(f"its buffer would not fit: {units.size(free)} of memory are free.")


def in_parallel(harness: Harness, arms: Sequence[Arm], doubt: str | None) -> Plan:
    """`doubt` is a sentence, unless parallel calls are shown to keep the data."""

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        best = cheapest_of_the_fastest(outcomes)
        return " ".join(filter(None, [as_fast(best), doubt])) if best else None

    return Plan(
        [harness.baseline(), *arms], conclude, choose=cheapest_of_the_fastest, seeks_fastest=True
    )


def variants(harness: Harness, values: Any) -> Plan:
    if not isinstance(values, Mapping) or not values:
        raise UpliftError(
            '`variants` compares datasets of yours. Pass them as `values={"name": dataset, ...}`.'
        )
    names = [str(name) for name in values]
    if BASELINE in names or len(set(names)) < len(names):
        raise UpliftError(f"Each variant needs a name of its own, and not {BASELINE!r}.")
    found = {}
    for name, dataset in zip(names, values.values(), strict=True):
        try:
            found[name] = harness.job.borrow_data(dataset)
        except UpliftError as error:
            raise UpliftError(f"Variant {name!r}: {error}") from None
    for variant in found.values():
        harness.snapshot.include(variant.reachable)

    def arm(name: str, variant: JobData) -> Arm:
        def batches() -> Batches:
            data = variant.open(harness.context, harness.job.model.backend, None)
            made = data.batches()
            harness.other_data.append(data)
            if abs(made.examples / harness.data.batches().examples - 1) > 0.2:
                result.note = "its batches are of another size, which changes what is learned."
            return made

        is_alike = variant.spec is not None and variant.spec == harness.job.data.spec
        result = harness.arm(name, batches, None if is_alike else harness.trainer.retraced())
        return result

    return Plan([harness.baseline(), *(arm(name, variant) for name, variant in found.items())])
