"""Races the candidates, and then proves the winner in rounds of its own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments.arms import Arm, Plan
from uplift_nb._experiments.conclusion import named
from uplift_nb._experiments.race import TURN_STEPS, compare
from uplift_nb._experiments.search import best_of
from uplift_nb._render import units
from uplift_nb._render.view import Tone
from uplift_nb._tf.lab.bench import Bench
from uplift_nb._tf.lab.pipeline_data import PipelineData
from uplift_nb._tf.lab.safety import Safety
from uplift_nb._tf.pipeline.building import build
from uplift_nb._tf.pipeline.elements import are_same, sample, serial
from uplift_nb._tf.pipeline.rewrites import autotuned_everywhere
from uplift_nb._tf.pipeline.tree import Node
from uplift_nb._tf.tuning.candidates import Candidate, Candidates, Recipe, new_cache

TUNED, FIRST_EPOCH, EVERYWHERE = "tuned", "tuned, first epoch", "AUTOTUNE everywhere"
# The parts of the time left that the two races may take. The rest is for the proof.
UNCACHED_SHARE, CACHED_SHARE = 0.35, 0.2
# With less than this part of the budget left, the search ends.
PROOF_SHARE = 0.3
# A smaller gain is not worth an edit.
SMALLEST_GAIN = 1.05
# With room for more than this, a pipeline is not called good.
GOOD_WITHIN = 1.2

_NO_TIME = "The budget allowed too few rounds, so your pipeline stays. Raise `budget_s`."


@dataclass(frozen=True)
class Tuned:
    tone: Tone
    title: str
    summary: str
    outcomes: Sequence[Outcome]
    notes: Sequence[str]
    tree: Node | None = None  # None if the user's pipeline stays
    dataset: Any = None


def tune(bench: Bench) -> Tuned:
    data, track = bench.pipeline, bench.track
    track.announce("timing each stage, and checking what may change")
    safety = Safety(data, bench.loan.generators)
    candidates = Candidates(data, safety, is_jittery=track.steps > TURN_STEPS)
    baseline, unchanged = bench.baseline(), Candidate(Recipe(), data.tree, ())
    is_thorough = True

    def arm_of(candidate: Candidate, name: str | None = None) -> Arm:
        name = name or ", ".join(candidate.changes).replace("`", "")
        return bench.arm(name, functools.partial(data.supply, candidate.tree))

    def winner(field: list[Candidate], share: float) -> Candidate:
        """The field is in order of preference, and the user's own pipeline comes before it."""
        nonlocal is_thorough
        field = [unchanged, *(candidate for candidate in field if candidate.changes)]
        arms = [baseline, *map(arm_of, field[1:])]
        leader = best_of(arms, track, share * track.budget.left_s)
        is_thorough &= all(len(arm.costs) > 1 or arm.failure is not None for arm in arms)
        return field[arms.index(leader)]

    uncached = candidates.uncached()
    best = winner(uncached, UNCACHED_SHARE) if uncached else unchanged
    if track.budget.left_s < PROOF_SHARE * track.budget.seconds:
        is_thorough = False
    elif cached := candidates.cached(best.recipe):
        best = winner([best, *cached], CACHED_SHARE)
    if best.changes and not _gives_the_same(data, safety, best):
        candidates.notes.append("A faster pipeline was dropped, because its elements differed.")
        best = unchanged

    arms = [baseline]
    if best.changes:
        arms.append(arm_of(best, TUNED))
    if cache := new_cache(best.tree):
        cold = replace(best, tree=best.tree.swapped(cache, cache.with_args(warm=False)))
        arms.append(arm_of(cold, FIRST_EPOCH))
    arms.append(arm_of(replace(best, tree=autotuned_everywhere(data.tree)), EVERYWHERE))
    arms[-1].note = "for comparison. It was not checked to be safe."
    advice = candidates.advice(best.recipe) if track.budget.left_s > 2 else []
    for candidate in advice:
        change = "in parallel" if candidate.recipe.daring == "calls" else "batch first"
        arms.append(arm_of(candidate, f"advice: {change}"))
        arms[-1].note = f"not applied. {'; '.join(candidate.risks)}."
    outcomes = compare(Plan(arms, needed=arms[1:2] if best.changes else ()), track)
    notes = list(dict.fromkeys(candidates.notes))
    tuned = _concluded(best, outcomes, notes, data)
    if is_thorough:
        return tuned
    if tuned.tree is None:
        return replace(tuned, tone="unknown", title="Cannot tell", summary=_NO_TIME)
    return replace(
        tuned, notes=[*notes, "The budget ended the search early; a larger one may find more."]
    )


def _gives_the_same(data: PipelineData, safety: Safety, best: Candidate) -> bool:
    """The whole pipeline, on top of the checks of each change. Shuffles only reorder."""
    specs = [tf.nest.flatten(build(tree).element_spec) for tree in (data.tree, best.tree)]
    if specs[0] != specs[1]:
        return False
    trees = [tree.without("shuffle").without("cache") for tree in (data.tree, best.tree)]
    is_loose = data.tree.original.options().deterministic is False or any(
        node.args.get("deterministic") is False or node.method == "choose_from_datasets"
        for node in data.tree.walk()
    )
    if is_loose or not best.keeps_order or best.tree.has("pinned") or safety.cache_risk(trees[0]):
        return True
    return are_same(*(sample(serial(build(tree)), 3, 0.2, 1).elements for tree in trees))


def _concluded(
    best: Candidate, outcomes: Sequence[Outcome], notes: list[str], data: PipelineData
) -> Tuned:
    tuned = named(outcomes, TUNED) if best.changes else None
    is_gain = tuned is not None and tuned.verdict == "faster" and tuned.speedup >= SMALLEST_GAIN
    floor = tuned.speedup if tuned and is_gain else 1.0
    tips = [
        f" With a change that is not known to be safe (`{o.name}`), it is {o.gain} as fast."
        for o in outcomes
        if o.name.startswith("advice") and o.low > floor and o.speedup > 1.1 * floor
    ]
    tip = "".join(tips[:1])
    cold = named(outcomes, FIRST_EPOCH) if new_cache(best.tree) else None
    if tuned and is_gain and cold and cold.verdict == "slower":
        tip = f" The first epoch is {cold.gain} as fast.{tip}"
        if 1 / cold.high + 1 / tuned.speedup > 2:
            summary = f"A cache gains {tuned.gain}, which does not repay filling it in two epochs."
            return Tuned("healthy", "No clear gain", summary + tip, outcomes, notes)
    if tuned and is_gain:
        when = " from the second epoch on" if new_cache(best.tree) else ""
        changes = units.listed(best.changes, most=len(best.changes))
        summary = f"Training is {tuned.gain} as fast{when}, with {changes}.{tip}"
        title = f"Tuned: {units.speedup(tuned.speedup)} as fast"
        return Tuned("gain", title, summary, outcomes, notes, best.tree, _built(best, data))
    judged = tuned or named(outcomes, EVERYWHERE)
    if not judged.high > 0 and judged.verdict != "failed":
        return Tuned("unknown", "Cannot tell", _NO_TIME, outcomes, notes)
    if tuned and tuned.high > GOOD_WITHIN:
        summary = f"The best change is {tuned.gain} as fast, which is no proof, so yours stays."
        return Tuned("unknown", "Cannot tell", summary + tip, outcomes, notes)
    everywhere = named(outcomes, EVERYWHERE)
    if not tip and everywhere.verdict == "faster" and everywhere.speedup > 1.1:
        tip = f" `{EVERYWHERE}`, which is not known to be safe here, is {everywhere.gain} as fast."
    summary = f"No safe change makes training faster, so your pipeline stays.{tip}"
    return Tuned("healthy", "No safe gain" if tip else "Already good", summary, outcomes, notes)


def _built(best: Candidate, data: PipelineData) -> Any:
    dataset = build(best.tree)
    # Keras's loaders hang such things as `class_names` on their datasets.
    vars(dataset).update((k, v) for k, v in vars(data.tree.original).items() if k[0] != "_")
    return dataset
