"""The pipelines that are worth trying: those that are safe, and those that the user might allow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import tensorflow as tf

from uplift_nb._core import units
from uplift_nb._core.risks import MIXING, ORDER, OVERWRITING, RANDOM, Risk
from uplift_nb._core.source import module_of
from uplift_nb._experiments.errors import describe_error
from uplift_nb._experiments.values import spelled
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData
from uplift_nb._frameworks.tensorflow.experiments.tuning.probe import Probe
from uplift_nb._frameworks.tensorflow.tfdata import rewrites
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge, unpinned
from uplift_nb._frameworks.tensorflow.tfdata.orders import pin
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import CachePlace
from uplift_nb._frameworks.tensorflow.tfdata.tree import AUTOTUNE, READERS, Node

WIDE_CALLS = (8, 32)
DEEP_PREFETCH = 16
MOST_CACHE_PLACES = 3
MOST_NAMED = 3
_TFDATA = "tensorflow.python.data.ops."
_SHUFFLE_BEFORE = "`shuffle` before `{}`"

Daring = Literal["in parallel", "batch first", "cache"]


@dataclass(frozen=True)
class Recipe:
    calls: int | None = None  # for the costly stages; 1 takes Python code out of parallel
    shuffles_early: bool = False
    batches_early: bool = False
    depth: int = AUTOTUNE
    caches: bool = False
    daring: Daring | None = None  # that change is made even where it is not shown to be safe


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    tree: Node
    changes: tuple[str, ...]
    questions: tuple[str, ...] = ()  # on the changes that were dared
    keeps_order: bool = True
    assumes: str = ""

    @property
    def fills_cache(self) -> bool:
        return new_cache(self.tree) is not None


class Candidates:
    def __init__(self, data: PipelineData, judge: Judge, probe: Probe, *, is_jittery: bool) -> None:
        self.notes: list[str] = []
        self.vetoes: list[str] = []  # of the second check
        self._data = data
        self._judge = judge
        self._probe = probe
        self._is_jittery = is_jittery
        self._tree = pin(data.tree, judge.is_repeatable)
        self._is_unordered = data.tree.original.options().deterministic is False
        caches = [n for n in self._tree.walk() if n.method == "cache" and data.is_warm]
        # What a full cache hides costs nothing, and a change to it could not be measured.
        self._hidden = {id(node.original) for cache in caches for node in cache.walk()}

    def uncached(self) -> list[Candidate]:
        """Those that change least come first."""
        stages = [node for node in self._tree.walk() if self._is_worth_threads(node)]
        early = Recipe(shuffles_early=True)
        recipes = [Recipe(), early, replace(early, calls=AUTOTUNE)]
        recipes += [replace(early, batches_early=True, calls=n) for n in (None, AUTOTUNE)]
        if any(self._probe.waits(node) for node in stages):
            recipes += [replace(early, calls=calls) for calls in WIDE_CALLS]
        if any(node.effects.python and not self._probe.waits(node) for node in stages):
            recipes.append(replace(early, calls=1))
        if self._is_jittery:
            recipes.append(replace(early, calls=AUTOTUNE, depth=DEEP_PREFETCH))
        return _distinct([self.made(recipe) for recipe in recipes])

    def cached(self, best: Recipe) -> list[Candidate]:
        recipes = [best, replace(best, batches_early=False), replace(best, batches_early=True)]
        found = [self.made(replace(recipe, caches=True)) for recipe in recipes]
        return _distinct([candidate for candidate in found if new_cache(candidate.tree)])

    def dared(self, best: Recipe) -> list[Candidate]:
        """The best one, each time with a change that `pure=` could not make safe."""
        recipes = [
            replace(self._widened(best), daring="in parallel"),
            replace(best, daring="batch first", batches_early=True),
            replace(best, daring="cache", caches=True),
        ]
        return [found for recipe in recipes if (found := self.made(recipe)).questions]

    def if_pure(self, best: Recipe) -> tuple[Candidate, list[str]] | None:
        """The one to expect if the user vouches for some functions, and their names."""
        risks = (r for node in self._data.tree.walk() for r in self._judge.risks(node))
        names = list(dict.fromkeys(risk.function for risk in risks if risk.is_a_question))
        if not names:
            return None
        recipe = replace(self._widened(best), shuffles_early=True, caches=True)

        def vouching_for(some: list[str]) -> Candidate:
            judge = self._judge.vouching_for(some)
            other = Candidates(self._data, judge, self._probe, is_jittery=False)
            other.notes, other.vetoes = self.notes, self.vetoes
            return other.made(recipe)

        found = vouching_for(names)
        for name in names[:MOST_NAMED]:
            fewer = [other for other in names if other != name]
            names = fewer if vouching_for(fewer).changes == found.changes else names
        return (found, names) if names else None

    def made(self, recipe: Recipe) -> Candidate:
        found = Candidate(recipe, self._tree, ())
        if recipe.shuffles_early:
            found = self._in_same_order(found, self._shuffling_early)
        if recipe.calls:
            found = self._in_parallel(found, recipe.calls)
        if recipe.batches_early:
            found = self._in_same_order(found, self._batching_early)
        if recipe.caches:
            found = self._caching(found)
        if not self._judge.prefetch(self._data.tree):
            found = _prefetching(found)
        return self._with_threads(found)

    def _widened(self, recipe: Recipe) -> Recipe:
        stages = [node for node in self._tree.walk() if self._is_worth_threads(node)]
        calls = WIDE_CALLS[-1] if any(map(self._probe.waits, stages)) else AUTOTUNE
        return recipe if (recipe.calls or 1) > 1 else replace(recipe, calls=calls)

    def _in_same_order(self, found: Candidate, move: Callable[[Candidate], Candidate]) -> Candidate:
        moved = move(found)
        return found if self._judge.reordering(found.tree, moved.tree) else moved

    def _is_consistent(self, node: Node) -> bool:
        """The second check, on a stage that the judge or the user holds to be repeatable."""
        if self._judge.is_repeatable(node) and self._probe.is_inconsistent(node):
            self.vetoes.append(f"`{node.label}` gave other results when it ran again, in threads.")
            return False
        return True

    def _with_threads(self, found: Candidate) -> Candidate:
        calls = found.recipe.calls or 0
        threads = self._data.tree.original.options().threading.private_threadpool_size or 0
        parallel = [node for node in found.tree.walk() if calls_of(node) != 1]
        if calls <= max(threads, rewrites.cores()) or not parallel:
            return found
        # A larger pool also widens the stages that the user made parallel.
        if not found.questions and any(map(self._judge.threads, parallel)):
            return found
        return _with(found, rewrites.with_threads(found.tree, calls), f"a pool of {calls} threads")

    def _is_worth_threads(self, node: Node) -> bool:
        if node.method not in rewrites.PARALLEL or id(node.original) in self._hidden:
            return False
        if node.method == "map" and module_of(node.functions[0]._func).startswith(_TFDATA):
            return False  # part of a method such as `sample_from_datasets`, which nobody can edit
        if node.method != "map" and not self._probe.has_several(node.inputs[0]):
            return False  # one file
        return self._probe.is_costly(node)

    def _shuffling_early(self, found: Candidate) -> Candidate:
        passed = []

        def may_pass(node: Node) -> bool:
            if id(node.original) in self._hidden or self._judge.shuffle_first(node):
                return False
            passed.extend([node.label] * self._is_consistent(node))
            return self._is_consistent(node)

        tree = rewrites.shuffling_early(found.tree, may_pass)
        return _with(found, tree, _SHUFFLE_BEFORE.format(passed[-1])) if passed else found

    def _in_parallel(self, found: Candidate, calls: int) -> Candidate:
        changed: dict[str, list[str]] = {}
        questions, mixes = [], []

        def change(node: Node) -> Node:
            if not self._is_worth_threads(node):
                return node
            before = calls_of(node)
            if calls == 1:
                if before == 1 or node.method != "map" or not node.effects.python:
                    return node
                changed.setdefault("not in parallel", []).append(f"`{node.label}`")
                return rewrites.in_series(node)
            wanted = calls if self._probe.waits(node) else AUTOTUNE
            if before >= max(wanted, rewrites.cores()) or (before == wanted == AUTOTUNE):
                return node
            risk = self._judge.threads(node)
            is_dared = risk and found.recipe.daring == "in parallel" and not risk.is_a_question
            if (risk and not is_dared) or not self._is_consistent(node):
                return node
            new = rewrites.in_parallel(node, wanted, unordered=self._is_unordered)
            if new is not node:
                how = "in parallel" + f" ({wanted} at a time)" * (wanted != AUTOTUNE)
                changed.setdefault(how, []).append(f"`{node.label}`")
                questions.extend([_ask_about_threads(node, risk)] if risk else [])
                mixes.append(node.method in ("flat_map", *READERS))
            return new

        tree = found.tree.rewritten(change)
        changes = [f"{units.listed(labels, MOST_NAMED)} {how}" for how, labels in changed.items()]
        return replace(
            _with(found, tree, *changes), questions=tuple(questions), keeps_order=not any(mixes)
        )

    def _batching_early(self, found: Candidate) -> Candidate:
        changes, questions, probe = [], [], self._probe

        def may_pass(node: Node, batch: Node) -> bool:
            if id(node.original) in self._hidden:
                return False
            risk = self._judge.batch_first(node)
            if risk is None:
                is_allowed = probe.is_traced_alike(node)
            else:
                is_allowed = found.recipe.daring == "batch first" and risk.kind == MIXING
                is_allowed = is_allowed and probe.gives_same_batches(node)
                ask = f"Given a batch, does `{node.label}` treat each example by itself?"
                questions.extend([ask] * is_allowed)
            changes.extend([f"`{batch.label}` before `{node.label}`"] * is_allowed)
            return is_allowed

        found = _with(found, rewrites.batching_early(found.tree, may_pass), *changes[-1:])
        return replace(found, questions=(*found.questions, *questions))

    def _caching(self, found: Candidate) -> Candidate:
        caches, is_dared = self._data.caches, found.recipe.daring == "cache"
        pool = rewrites.with_threads(found.tree, found.recipe.calls or 0)
        for place, risk in islice(self._cache_places(found.tree, is_dared), MOST_CACHE_PLACES):
            try:
                filled = self._data.filled(place.stage, () if pool is found.tree else (pool,))
            except tf.errors.OpError as error:
                self.notes.append(
                    f"No cache was tried, since a full pass fails: {describe_error(error)}"
                )
                break
            misfit, label = caches.misfit(filled), f"`{place.stage.label}`"
            if not misfit or (is_dared and not caches.is_too_large(filled)):
                size = "" if misfit else f" of {units.size(filled.total_bytes)}"
                questions = [f"Do all the results of {label} fit in memory?"] * bool(misfit)
                questions += [f"Does all code after {label} leave its arrays unchanged?"] * bool(
                    risk
                )
                # A shuffle that was moved before these stages is now behind them again.
                undone = {_SHUFFLE_BEFORE.format(node.label) for node in place.stage.walk()}
                found = replace(found, changes=tuple(c for c in found.changes if c not in undone))
                found = _with(found, place.tree, f"a `cache`{size} after {label}")
                assumes = self._judge.assumptions(place.stage)
                return replace(found, questions=tuple(questions), assumes=assumes)
            self.notes.append(f"No cache was put after {label}: {misfit}.")
            if not filled.total_bytes >= 0:
                break
        return found

    def _cache_places(self, tree: Node, is_dared: bool) -> Iterator[tuple[CachePlace, Risk | None]]:
        """The latest comes first, as it saves the most."""
        for place in reversed(rewrites.cache_places(tree)):
            risk = self._judge.cache(place, tree)
            is_allowed = risk is None or (is_dared and risk.kind == OVERWRITING)
            if is_allowed and all(map(self._is_consistent, unpinned(place.stage))):
                yield place, risk


def new_cache(tree: Node) -> Node | None:
    return next((n for n in tree.walk() if n.method == "cache" and n.original is None), None)


def _ask_about_threads(node: Node, risk: Risk) -> str:
    if risk.kind == RANDOM:
        return f"May the random numbers of `{node.label}` go to other examples in each run?"
    if risk.kind == ORDER and node.method != "map":
        return f"May the elements of `{node.label}` come in another order?"
    return f"Can `{node.label}` run in parallel, although {risk.reason}?"


def calls_of(node: Node) -> int:
    return int(node.args.get("num_parallel_calls", node.args.get("num_parallel_reads", 1)))


def _prefetching(found: Candidate) -> Candidate:
    """A depth that the user chose stays, unless it is 0 or 1, or a deeper one is wanted."""
    depth, last = found.recipe.depth, rewrites.last_stage(found.tree)
    tree = rewrites.prefetching(found.tree, depth)
    is_deep = last.method == "prefetch" and last.args["buffer_size"] >= max(depth, 2)
    if tree is found.tree or is_deep:
        return found
    return _with(found, tree, f"`prefetch({spelled(depth)})`")


def _with(found: Candidate, tree: Node, *changes: str) -> Candidate:
    return replace(found, tree=tree, changes=(*found.changes, *changes))


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    found: dict[tuple[str, ...], Candidate] = {}
    for candidate in candidates:
        found.setdefault(candidate.changes, candidate)
    return [candidate for candidate in found.values() if candidate.changes]
