"""Searches among the candidates, and then proves the winner in rounds of its own."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.edits import Fix
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.risks import ask_if_pure
from uplift_nb._experiments.arms import TIMED_STEPS, Arm, Plan
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.purity.outside import name_of
from uplift_nb._experiments.rounds import compare
from uplift_nb._experiments.search import best_of
from uplift_nb._experiments.tuning import EVERYWHERE, FIRST_EPOCH, TUNED, Offer, Tuned, conclude
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData, pipeline_of
from uplift_nb._frameworks.tensorflow.experiments.tuning.candidates import (
    Candidate,
    Candidates,
    Recipe,
    new_cache,
)
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.replaying import other_pipelines
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.writing import Checks, write_fix
from uplift_nb._frameworks.tensorflow.experiments.tuning.probe import Probe
from uplift_nb._frameworks.tensorflow.tfdata import code
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge, names_of
from uplift_nb._frameworks.tensorflow.tfdata.orders import pin
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import (
    autotuned_everywhere,
    batching,
    final_batches,
)
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node
from uplift_nb._frameworks.tensorflow.tfdata.verifying import Reference, checked_code

# The parts of the time left that the searches may take. The rest is for the proof.
UNCACHED_SHARE, CACHED_SHARE, PLAIN_SHARE = 0.35, 0.2, 0.15
# With less than this part of the budget left, the search ends.
PROOF_SHARE = 0.3
# The last checks start the pipeline about this often.
CHECK_STARTS = 6


def tune(harness: Harness, pure: Sequence[Any], namespace: Mapping[str, Any]) -> Tuned:
    _require_known(pure, read(harness.job.data.value))
    others = other_pipelines(harness.job.data.value)
    data, context, budget = pipeline_of(harness), harness.context, harness.context.budget
    context.announce("timing each stage, and checking what may change")
    judge, probe = Judge(data.tree, pure), Probe(data, budget)
    candidates = Candidates(data, judge, probe, is_jittery=context.steps > TIMED_STEPS)
    baseline, unchanged = harness.baseline(), Candidate(Recipe(), data.tree, ())
    is_thorough = True

    def has_time() -> bool:
        return budget.left_s >= PROOF_SHARE * budget.seconds

    def arm_of(candidate: Any, name: str | None = None, note: str = "") -> Arm:
        name = name or ", ".join(candidate.changes).replace("`", "")
        return harness.arm(name, functools.partial(data.batches, candidate.tree), note=note)

    def winner(field: list[Candidate], share: float) -> Candidate:
        """The field is in order of preference, and the user's own pipeline comes before it."""
        nonlocal is_thorough
        field = [unchanged, *(candidate for candidate in field if candidate.changes)]
        arms = [baseline, *map(arm_of, field[1:])]
        leader = best_of(arms, context, share * budget.left_s)
        is_thorough &= all(len(arm.costs) > 1 or arm.failure is not None for arm in arms)
        return field[arms.index(leader)]

    uncached = candidates.uncached()
    best = winner(uncached, UNCACHED_SHARE) if uncached else unchanged
    if not has_time():
        is_thorough = False
    elif cached := candidates.cached(best.recipe):
        best = winner([best, *cached], CACHED_SHARE)

    text, fix = None, Fix()
    if best.changes and budget.left_s < CHECK_STARTS * data.sampled.start_s:
        best, is_thorough = unchanged, False
    if best.changes:
        context.announce("checking the elements, and the code")
        reference = Reference(judge, data.sample_s / 2)
        matches = functools.partial(reference.is_matched_by, keeps_order=best.keeps_order)

        def fix_of(found: Candidate) -> Fix:
            fits = functools.partial(_have_room, data, found.tree)
            checks = Checks(others, matches, fits, pure, found.keeps_order)
            return write_fix(data.tree, found.tree, namespace, checks)

        fix = fix_of(best)
        # An early shuffle comes with most candidates, and is the hardest change to write.
        if not fix.sources and best.recipe.shuffles_early and has_time():
            plain = candidates.made(replace(best.recipe, shuffles_early=False))
            is_other = plain.changes not in ((), best.changes)
            if is_other and (other := fix_of(plain)).sources:
                is_as_fast = winner([plain, best], PLAIN_SHARE) is plain
                best, fix = (plain, other) if is_as_fast else (best, fix)
        if matches(best.tree):
            text = checked_code(best.tree, data.tree.original, namespace, matches)
            fix = _with_code(fix, text)
        else:
            candidates.notes.append("A faster pipeline was dropped, because its data differed.")
            best = unchanged

    arms = [baseline, *([arm_of(best, TUNED)] if best.changes else [])]
    offers = _offers(candidates, judge, best) if has_time() else []
    arms += [arm_of(offer.candidate, offer.arm, offer.note) for offer in offers]
    if cache := new_cache(best.tree):
        cold = replace(best, tree=best.tree.swapped(cache, cache.with_args(warm=False)))
        arms.append(arm_of(cold, FIRST_EPOCH))
    everywhere = replace(best, tree=autotuned_everywhere(data.tree))
    arms.append(arm_of(everywhere, EVERYWHERE, "for comparison. It was not checked to be safe."))
    needed = arms[1 : 1 + bool(best.changes) + bool(offers)]
    outcomes = compare(Plan(arms, needed=needed or None), context)

    notes = list(dict.fromkeys([*candidates.vetoes, *candidates.notes]))
    tuned = conclude(best, offers, outcomes, notes, candidates.vetoes, is_thorough=is_thorough)
    if tuned.tone != "gain":
        return tuned
    dataset = build(best.tree)
    # Keras's loaders hang such things as `class_names` on their datasets.
    vars(dataset).update((k, v) for k, v in vars(data.tree.original).items() if k[0] != "_")
    return replace(tuned, dataset=dataset, code=text or code.in_words(best.changes), fix=fix)


def rebatch(harness: Harness, size: int, namespace: Mapping[str, Any]) -> tuple[Any, Fix]:
    """The pipeline with batches of another size, if it can be given them, and that change."""
    checks = Checks(other_pipelines(harness.job.data.value))
    old = pipeline_of(harness).tree
    tree = pin(old, Judge(old).is_repeatable)
    if not final_batches(tree):
        return None, Fix(steps=(f"Make batches of {size} where the pipeline is built.",))
    tree = batching(tree, size)
    return build(tree), write_fix(old, tree, namespace, checks)


def _with_code(fix: Fix, text: str | None) -> Fix:
    """Where there is no diff, code in the user's own names is the next best thing."""
    if fix.sources:
        return fix
    if text and not code.digs(text):
        return replace(fix, code=text)
    return replace(fix, notes=(*fix.notes, "`tuning.dataset` has these changes already."))


def _have_room(data: PipelineData, tuned: Node, stages: Sequence[Node]) -> bool:
    """Whether caches after these stages of other pipelines fit beside that of the tuned one."""
    if not stages:
        return True
    own = [data.filled(cache.inputs[0])] if (cache := new_cache(tuned)) else []
    others = [
        data.caches.filled(stage, functools.partial(stage.without, "cache")) for stage in stages
    ]
    distinct = {id(filled): filled for filled in (*own, *others)}.values()
    total_bytes = sum(filled.total_bytes for filled in distinct)
    return not any(data.caches.misfit(replace(each, total_bytes=total_bytes)) for each in others)


def _offers(candidates: Candidates, judge: Judge, best: Candidate) -> list[Offer]:
    """The changes that are not shown to be safe. They are measured, and never applied."""
    offers = []
    if asked := candidates.if_pure(best.recipe):
        found, names = asked
        doubted = {n: r for n in judge.tree.walk() for r in judge.risks(n) if r.function in names}
        question = ask_if_pure(names, reads_files=all(map(judge.reads_files, doubted)))
        why = units.listed(dict.fromkeys(risk.reason for risk in doubted.values()))
        offers.append(
            Offer("advice: if pure", found, question, f"not applied, since {why}.", names)
        )
    for found in candidates.dared(best.recipe):
        note = "not applied, since it is not shown to keep the data."
        offers.append(
            Offer(f"advice: {found.recipe.daring}", found, " ".join(found.questions[:2]), note)
        )
    return offers


def _require_known(pure: Sequence[Any], tree: Any) -> None:
    names = [name for node in tree.walk() for name in names_of(node)]
    known = {*names, *(name_of(entry) for entry in pure if not isinstance(entry, str))}
    for entry in pure:
        if isinstance(entry, str) and entry not in known:
            own = units.listed((f"`{name}`" for name in dict.fromkeys(names)), 8) or "none"
            raise UpliftError(
                f"There is no function `{entry}` to call pure. The pipeline has {own}."
            )
