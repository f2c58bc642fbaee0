"""The pipelines that are worth trying, and safe to."""

from dataclasses import dataclass, replace

import tensorflow as tf
from tensorflow.python.framework import random_seed

from uplift_nb._experiments.race import reason
from uplift_nb._render import units
from uplift_nb._tf.lab.pipeline_data import PipelineData
from uplift_nb._tf.lab.safety import Safety
from uplift_nb._tf.lab.values import spelled
from uplift_nb._tf.pipeline import rewrites
from uplift_nb._tf.pipeline.tree import AUTOTUNE, READERS, Node

WIDE_CALLS = (8, 32)
DEEP_PREFETCH = 16
MOST_CACHE_PLACES = 3
# With one of these, another order of reading would give other elements, or pair them otherwise.
_BY_POSITION = ("take", "skip", "shard", "zip", "enumerate", "take_while", "scan", "window")


@dataclass(frozen=True)
class Recipe:
    calls: int | None = None  # for the costly stages; 1 takes Python code out of parallel
    shuffles_early: bool = False
    batches_early: bool = False
    depth: int = AUTOTUNE
    caches: bool = False
    daring: str | None = None  # "calls" or "batches": that change is made even where it is not safe


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    tree: Node
    changes: tuple[str, ...]
    risks: tuple[str, ...] = ()
    keeps_order: bool = True


class Candidates:
    def __init__(self, data: PipelineData, safety: Safety, *, is_jittery: bool) -> None:
        self.notes: list[str] = []
        self._data = data
        self._safety = safety
        self._is_jittery = is_jittery
        self._tree = data.tree.rewritten(_pinned)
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
        if any(self._safety.waits(node) for node in stages):
            recipes += [replace(early, calls=calls) for calls in WIDE_CALLS]
        if any(node.effects.python and not self._safety.waits(node) for node in stages):
            recipes.append(replace(early, calls=1))
        if self._is_jittery:
            recipes.append(replace(early, calls=AUTOTUNE, depth=DEEP_PREFETCH))
        return _distinct([self.made(recipe) for recipe in recipes])

    def cached(self, best: Recipe) -> list[Candidate]:
        recipes = [best, replace(best, batches_early=False), replace(best, batches_early=True)]
        found = [self.made(replace(recipe, caches=True)) for recipe in recipes]
        return _distinct([candidate for candidate in found if new_cache(candidate.tree)])

    def advice(self, best: Recipe) -> list[Candidate]:
        """The best one with a change that cannot be shown to be safe."""
        stages = [node for node in self._tree.walk() if self._is_worth_threads(node)]
        calls = WIDE_CALLS[0] if any(map(self._safety.waits, stages)) else AUTOTUNE
        recipes = [
            replace(best, daring="calls", calls=best.calls if (best.calls or 1) > 1 else calls),
            replace(best, daring="batches", batches_early=True),
        ]
        return [found for recipe in recipes if (found := self.made(recipe)).risks]

    def made(self, recipe: Recipe) -> Candidate:
        found = Candidate(recipe, self._tree, ())
        if recipe.shuffles_early:
            found = self._shuffling_early(found)
        if recipe.calls:
            found = self._in_parallel(found, recipe.calls)
        if recipe.batches_early:
            found = self._batching_early(found)
        if recipe.caches:
            found = self._caching(found)
        return self._with_threads(_prefetching(found))

    def _with_threads(self, found: Candidate) -> Candidate:
        calls = found.recipe.calls or 0
        threads = self._data.tree.original.options().threading.private_threadpool_size or 0
        is_parallel = any(_calls_of(node) != 1 for node in found.tree.walk())
        if calls <= max(threads, rewrites.cores()) or not is_parallel:
            return found
        return _with(found, rewrites.with_threads(found.tree, calls), f"a pool of {calls} threads")

    def _is_worth_threads(self, node: Node) -> bool:
        if node.method not in rewrites.PARALLEL or id(node.original) in self._hidden:
            return False
        if node.method != "map" and not self._safety.has_several(node.inputs[0]):
            return False  # one file
        return self._safety.is_costly(node)

    def _shuffling_early(self, found: Candidate) -> Candidate:
        passed = []

        def may_pass(node: Node) -> bool:
            effects = node.effects
            is_free = effects.random and not (effects.seeded or effects.python)
            is_free = is_free and replace(effects, random=False).is_repeatable
            is_safe = is_free or self._safety.is_repeatable(node)
            if is_safe and id(node.original) not in self._hidden:
                passed.append(node.label)
                return True
            return False

        tree = rewrites.shuffling_early(found.tree, may_pass)
        return _with(found, tree, f"`shuffle` before `{passed[-1]}`") if passed else found

    def _in_parallel(self, found: Candidate, calls: int) -> Candidate:
        changes, risks, mixes = [], [], []

        def change(node: Node) -> Node:
            if not self._is_worth_threads(node):
                return node
            before = _calls_of(node)
            if calls == 1:
                if before == 1 or node.method != "map" or not node.effects.python:
                    return node
                changes.append(f"`{node.label}` not in parallel")
                return rewrites.in_series(node)
            wanted = calls if self._safety.waits(node) else AUTOTUNE
            if before >= max(wanted, rewrites.cores()) or (before == wanted == AUTOTUNE):
                return node
            risk = self._safety.parallel_risk(node) or self._order_risk(node)
            if risk and found.recipe.daring != "calls":
                return node
            new = rewrites.in_parallel(node, wanted, unordered=self._is_unordered)
            if new is not node:
                changes.append(f"`{node.label}` in parallel ({spelled(wanted)})")
                risks.extend([f"`{node.label}` in parallel: {risk}"] if risk else [])
                mixes.append(node.method in ("flat_map", *READERS))
            return new

        found = _with(found, found.tree.rewritten(change), *changes)
        return replace(found, risks=(*found.risks, *risks), keeps_order=not any(mixes))

    def _order_risk(self, node: Node) -> str | None:
        if node.method not in ("flat_map", *READERS):
            return None
        if self._tree.has(*_BY_POSITION) or not any(map(rewrites.reshuffles, self._tree.walk())):
            return "it mixes its inputs, so the elements come in another order"
        return None

    def _batching_early(self, found: Candidate) -> Candidate:
        changes, risks = [], []

        def may_pass(node: Node, batch: Node) -> bool:
            if id(node.original) in self._hidden or not self._safety.takes_batches(node):
                return False
            risk = self._safety.batching_risk(node)
            is_random = not self._safety.is_repeatable(node)
            if risk and not (is_random and found.recipe.daring == "batches"):
                return False
            changes.append(f"`{batch.label}` before `{node.label}`")
            risks.extend([f"{changes[-1]}: {risk}"] if risk else [])
            return True

        found = _with(found, rewrites.batching_early(found.tree, may_pass), *changes[-1:])
        return replace(found, risks=(*found.risks, *risks))

    def _caching(self, found: Candidate) -> Candidate:
        places = rewrites.cache_places(found.tree)
        safe = [place for place in places if not self._safety.cache_risk(place.stage)]
        calls = found.recipe.calls or 0
        pool = rewrites.with_threads(found.tree, calls)
        for place in safe[: -MOST_CACHE_PLACES - 1 : -1]:
            try:
                filled = self._data.filled(place.stage, () if pool is found.tree else (pool,))
            except tf.errors.OpError as error:
                self.notes.append(f"No cache was tried, since a full pass fails: {reason(error)}")
                break
            misfit = self._data.caches.misfit(filled)
            if not misfit:
                size = units.size(filled.total_bytes)
                return _with(found, place.tree, f"a `cache` of {size} after `{place.stage.label}`")
            self.notes.append(f"No cache was put after `{place.stage.label}`: {misfit}.")
            if not filled.total_bytes >= 0:
                break
        return found


def new_cache(tree: Node) -> Node | None:
    return next((n for n in tree.walk() if n.method == "cache" and n.original is None), None)


def _calls_of(node: Node) -> int:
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


def _pinned(node: Node) -> Node:
    """A fixed order often splits training from validation, and only its seeds can repeat it."""
    is_fixed = node.method == "shuffle" and not rewrites.reshuffles(node)
    if is_fixed and "seed" in node.args and tf.executing_eagerly():
        is_fixed = random_seed.get_seed(node.args["seed"])[0] != int(node.original._seed)
    if is_fixed or node.method == "opaque":
        return Node("pinned", (), {"tree": node}, node.original)
    return node
