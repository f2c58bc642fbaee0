"""Asks the judge about every stage of a watched pipeline, so that its printed fixes are safe.

The answers are saved with the run, as a file is judged where the pipeline no longer exists.
"""

import ast
import linecache
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any

from uplift_nb._core.measurements import Stage
from uplift_nb._core.risks import ORDER, RANDOM, Risk, StageRisks
from uplift_nb._experiments.purity import index
from uplift_nb._frameworks.tensorflow.tfdata import rewrites
from uplift_nb._frameworks.tensorflow.tfdata.code import spell_argument
from uplift_nb._frameworks.tensorflow.tfdata.describe import Pipeline, origin_of
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.names import Names, calls_at
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.tree import BATCHES, Node, is_function

_NO_PLACE = Risk(ORDER, "a cache there would freeze a shuffle, or never be complete")

_known: "weakref.WeakKeyDictionary[Any, tuple[int, list[Stage]]]" = weakref.WeakKeyDictionary()


def with_answers(dataset: Any, pipeline: Pipeline) -> list[Stage]:
    """A loop of short fits pays only once. A new cell may change what a function reads."""
    if dataset not in _known or _known[dataset][0] != len(linecache.cache):
        with index.limited():
            stages = _ask(dataset, pipeline)
        _known[dataset] = len(linecache.cache), stages
    return _known[dataset][1]


def _ask(dataset: Any, pipeline: Pipeline) -> list[Stage]:
    judge = Judge(read(dataset))
    nodes = {id(node.original): node for node in judge.tree.walk()}
    ends = [nodes.get(id(reference())) for reference in pipeline.datasets]
    # What a helper such as `image_dataset_from_directory` does inside, the user cannot move.
    movable = {n for n, s in zip(ends, pipeline.stages, strict=True) if s.kind != "helper"}
    shuffled_early = rewrites.shuffling_early(judge.tree, lambda _: True)
    return [
        stage
        if node is None
        else replace(
            stage,
            random=bool(node.functions) and any(r.kind == RANDOM for r in judge.risks(node)),
            risks=_risks(judge, node, movable, shuffled_early),
            arguments=_arguments(judge, node),
        )
        for stage, node in zip(pipeline.stages, ends, strict=True)
    ]


def _risks(judge: Judge, node: Node, movable: set[Node | None], shuffled_early: Node) -> StageRisks:
    found = StageRisks(threads=judge.threads(node), prefetch=judge.prefetch(node), cache=_NO_PLACE)
    if node.method == "map":
        # A fix may move a shuffle past several maps, so each answers for the furthest move.
        shuffle_first = judge.shuffle_first(node) or judge.reordering(judge.tree, shuffled_early)
        found = replace(found, batch_first=judge.batch_first(node), shuffle_first=shuffle_first)
    chain = node.chain()
    place = rewrites.cache_at(chain, len(chain))
    if place is None or any(n.method == "ignore_errors" for n in judge.downstream(node)):
        return found
    moved = [part for part in chain[1:] if rewrites.moves_behind_cache(part)]
    risk = judge.cache(place._replace(tree=judge.tree.swapped(node, place.tree)), judge.tree)
    if not movable.issuperset(moved):
        risk = Risk(RANDOM, "a cache after it would freeze the order that it shuffles into")
    methods = tuple(dict.fromkeys(part.method for part in moved))
    return replace(found, cache=risk, behind_cache=methods, assumes=judge.assumptions(place.stage))


def _arguments(judge: Judge, node: Node) -> tuple[str, ...] | None:
    """None if they cannot be written out, or hold text, which is not saved."""
    if node.method not in ("map", "interleave", "flat_map", *BATCHES) or getattr(
        node.original, "_name", None
    ):
        return None
    args = dict(node.args)
    if node.method == "interleave" and "num_parallel_calls" not in args:
        args.setdefault("cycle_length", rewrites.cores())  # the default differs in parallel
    is_unordered = judge.tree.original.options().deterministic is False
    if is_unordered and "num_parallel_calls" not in args and node.method not in BATCHES[1:]:
        args["deterministic"] = True
    words: list[str] = []
    for key, value in args.items():
        text = _function_text(node, value) if is_function(value) else spell_argument(key, value)
        if text is None or "'" in text or '"' in text:
            return None
        words.append(text if not words else f"{key}={text}")
    return tuple(words)


def _function_text(node: Node, wrapper: Any) -> str | None:
    """As it stands in the user's call, if that call was seen."""
    origin, function = origin_of(node.original), wrapper._func
    calls = calls_at(origin) if origin and origin.entry == node.method else []
    # In a chain over several lines, each call ends on the line of its own arguments.
    calls = [c for c in calls if origin and c.func.end_lineno == origin.written_at.line] or calls
    with suppress(ValueError, IndexError):
        [call] = calls
        return ast.unparse(call.args[0])
    return Names(getattr(function, "__globals__", {})).function(function)
