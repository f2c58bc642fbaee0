"""The `cache` experiment: where a cache could stand, cold and warm."""

from collections.abc import Sequence
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import UNSAFE, Outcome
from uplift_nb._core.risks import Risk, ask_if_pure
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import BASELINE, Arm, NotRun, Plan
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.conclusion import as_fast, fastest
from uplift_nb._experiments.harness import Harness
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData, pipeline_of
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import CachePlace, cache_places
from uplift_nb._frameworks.tensorflow.tfdata.tree import BATCHES, Node

MOST_PLACES = 3


def cache(harness: Harness, values: Any) -> Plan:
    data = pipeline_of(harness)
    judge = Judge(data.tree)
    places = _named([place for place in cache_places(data.tree) if place.stage.method != "take"])
    if values is not None:
        places = {name: places[name] for name in checked.choices(values, list(places))}
    else:
        places = {n: p for n, p in places.items() if p.stage.method not in BATCHES} or places
        safe = [name for name, place in places.items() if not judge.cache(place, data.tree)]
        wanted = list(dict.fromkeys([*safe[-1:], *reversed(places)]))[:MOST_PLACES]
        places = {name: place for name, place in places.items() if name in wanted}
    arms, unsafe, colds = [], dict[str, Risk](), dict[str, str]()
    if data.tree.has("cache"):
        arms.append(harness.arm("no cache", lambda: data.batches(data.tree.without("cache"))))
        other = _in_state(data.tree, warm=not data.is_warm)
        name = f"your cache, {'cold' if data.is_warm else 'warm'}"
        arms.append(harness.arm(name, lambda: data.batches(other)))
        if not data.is_warm:
            colds[name] = BASELINE
    for name, place in places.items():
        risk = judge.cache(place, data.tree)
        pair = [_arm(harness, data, name, place, risk, warm=warm) for warm in (False, True)]
        unsafe |= {arm.name: risk for arm in pair if risk}
        colds[pair[1].name] = pair[0].name
        arms += pair
    if not arms:
        raise UpliftError(
            "There is no place for a cache: the pipeline does no work that one would save, or "
            "any cache would freeze a shuffle or never be complete."
        )

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        best = fastest([outcome for outcome in outcomes if outcome.name not in unsafe])
        if best and (place := places.get(best.name.removeprefix("after ").removesuffix(", warm"))):
            filled = data.filled(place.stage)
            misfit = data.caches.misfit(filled)
            fit = f"It takes {units.size(filled.total_bytes)}, which fits"
            fit = f"It may not fit: {misfit}" if misfit else fit
            return (
                f"With a cache {best.name.removesuffix(', warm')}, the epochs after the first are "
                f"{best.pace}. {fit}. {judge.assumptions(place.stage)}"
            ).rstrip()
        if not best and (risky := fastest(outcomes)):
            where, risk = risky.name.rpartition(",")[0], unsafe[risky.name]
            if risk.is_a_question:
                asked = ask_if_pure([risk.function])
                return f"{asked} Then with a cache {where}, training is {risky.pace}."
            return f"Do not cache {where}: {risk.reason}."
        return as_fast(best) if best else None

    return Plan([harness.baseline(), *arms], conclude, not_gains=list(unsafe), colds=colds)


def _named(places: list[CachePlace]) -> dict[str, CachePlace]:
    labels = [place.stage.label for place in places]
    return {
        label + (f" #{labels[: index + 1].count(label)}" if labels.count(label) > 1 else ""): place
        for index, (label, place) in enumerate(zip(labels, places, strict=True))
    }


def _in_state(tree: Node, *, warm: bool) -> Node:
    return tree.rewritten(lambda n: n.with_args(warm=warm) if n.method == "cache" else n)


def _arm(
    harness: Harness,
    data: PipelineData,
    name: str,
    place: CachePlace,
    risk: Risk | None,
    *,
    warm: bool,
) -> Arm:
    def batches() -> Batches:
        filled = data.filled(place.stage)
        arm.extras |= {"cache_bytes": filled.total_bytes}
        misfit = data.caches.misfit(filled)
        if data.caches.is_too_large(filled):
            raise NotRun(f"it does not fit in memory: {misfit}. `cache(filename)` uses the disk.")
        remarks = [f"{UNSAFE}: {risk.reason}."] if risk else []
        if warm and not filled.is_complete:
            remarks.append("an estimate, since it was not filled.")
        remarks += [f"It may not fit: {misfit}."] if misfit else []
        arm.note = " ".join(remarks)
        return data.batches(_in_state(place.tree, warm=warm))

    arm = harness.arm(f"after {name}, {'warm' if warm else 'cold'}", batches)
    return arm
