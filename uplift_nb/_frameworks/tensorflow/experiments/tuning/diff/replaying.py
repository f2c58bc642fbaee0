"""Runs the changed calls, and checks what they make of each pipeline that they build.

The user's cell is never run again, since it may train or download. The changed calls are, in the
order in which the old ones ran. An argument whose text is unchanged keeps the value that it had.
"""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from uplift_nb._core import parsing
from uplift_nb._core.heap import Heap
from uplift_nb._experiments.editing import flow
from uplift_nb._experiments.editing.arguments import parameters_of, read_arguments
from uplift_nb._experiments.editing.editor import Call, Editor, Edits
from uplift_nb._experiments.editing.program import NoDiff, Place, Program
from uplift_nb._frameworks.tensorflow.experiments.tuning.candidates import calls_of
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.places import (
    Reading,
    is_shuffle_of_files,
    is_written_out,
)
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.planning import (
    TENSORFLOW,
    function_of,
)
from uplift_nb._frameworks.tensorflow.tfdata.building import is_ours
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.rewrites import CachePlace
from uplift_nb._frameworks.tensorflow.tfdata.tree import AUTOTUNE, BATCHES, Node


class Replay:
    def __init__(self, program: Program, editor: Editor, edits: Edits) -> None:
        self._program, self._editor, self._edits = program, editor, edits

    def run(self, tree: Node, places: Reading, consumer: Node | None = None) -> Node:
        chain = tree.chain()
        stages: dict[Place | None, Node] = {places[n]: n for n in chain if n in places}
        made = chain[0].on(*(self.run(source, places, chain[0]) for source in chain[0].inputs))
        for node, following in zip(chain, [*chain[1:], consumer], strict=True):
            place = places.get(node)
            if place is None or place not in self._edits or _goes_on(place, following, places):
                made = made if node is chain[0] else node.on(made)
                continue
            for call in self._edits[place]:
                stage = node if call.place == place else stages.get(call.place)
                if call.place and stage is None:
                    raise NoDiff(f"the call at {call.place} is not always made")
                made = made if stage is chain[0] else self._make(call, stage, made, place)
        return made

    def _make(self, call: Call, stage: Node | None, source: Node, place: Place) -> Node:
        if stage and not (call.arguments or call.method):
            return stage.on(source)
        if stage and is_shuffle_of_files(stage, place):
            return source
        written = self._editor.read_back(call)
        method = Place(place.document, written).name
        parameters = parameters_of(function_of(method))
        receiver = [None] * ("self" in inspect.signature(function_of(method)).parameters)
        keywords = dict.fromkeys(keyword.arg for keyword in written.keywords if keyword.arg)
        inspect.signature(function_of(method)).bind_partial(*receiver, *written.args, **keywords)
        after = read_arguments(written, parameters)
        before = read_arguments(call.place.call, parameters) if call.place else {}
        scope = self._scope(call, place)
        changed = {
            key: eval(after.get(key, "None"), scope)
            for key in {**before, **after}
            if before.get(key) != after.get(key)
        }
        node = replace(stage, method=method, is_changed=True) if stage else Node(method)
        return node.on(source).with_args(**changed)

    def _scope(self, call: Call, place: Place) -> dict[str, Any]:
        scope: dict[str, Any] = {}
        for name, meaning in flow.meanings_at(self._program, place).items():
            if meaning in TENSORFLOW or (meaning or "").endswith(".AUTOTUNE"):
                scope[name] = tf if meaning in TENSORFLOW else AUTOTUNE
        exec(parsing.compile_quietly("\n".join([*call.imports, *call.setup])), scope)
        return scope


def _goes_on(place: Place, following: Node | None, places: Reading) -> bool:
    """Whether the call is of a helper that makes the following stage too."""
    return bool(
        following and places.get(following) == place and not is_written_out(following, place)
    )


def other_pipelines(dataset: Any) -> list[Any]:
    """The user's other datasets that exist now, but for those that only feed another.

    Ask before an experiment begins, since it makes datasets of its own.
    """
    gc.collect()
    with Heap() as heap:
        live = heap.instances_of(tf.data.Dataset)
    # One that was made inside a traced function has no values to read.
    live = [each for each in live if hasattr(vars(each).get("_variant_tensor_attr"), "numpy")]
    live = [each for each in live if not any(map(is_ours, _with_inputs(each)))]
    parts = set(map(id, _with_inputs(dataset)))
    parts |= {id(part) for each in live for part in (*each._inputs(), *vars(each).values())}
    return [each for each in live if id(each) not in parts]


def keeps_data(judge: Judge, after: Node, fits: Callable[[Sequence[Node]], bool]) -> bool:
    """Whether the judge of a pipeline allows what was done to it for the sake of another.

    `fits` says whether caches after these stages have room.
    """
    before, nodes = judge.tree, list(after.walk())
    added = [node for node in nodes if node.original is None]
    kept = {id(node.original) for node in nodes}
    lost = {node.method for node in before.walk() if id(node.original) not in kept}
    cached = [node.inputs[0] for node in added if node.method == "cache"]
    risks = [judge.reordering(before, after)]
    risks += [judge.cache(CachePlace(stage, after), before) for stage in cached]
    risks += [judge.prefetch(before) for node in added if node.method == "prefetch"]
    has_pool = any(node.method == "with_options" for node in added)
    for node in (node for node in nodes if node.original is not None):
        own = judge.own(node)
        is_wider = calls_of(node) != 1 and (has_pool or calls_of(node) != calls_of(own))
        risks += [judge.threads(node)] if is_wider else []
        passed = _earlier(node) ^ _earlier(own) if node.method == "map" else set()
        risks += [judge.shuffle_first(node)] if "shuffle" in dict(passed).values() else []
        risks += [judge.batch_first(node)] if set(BATCHES) & {*dict(passed).values()} else []
    return lost <= {node.method for node in added} and not any(risks) and fits(cached)


def _earlier(node: Node) -> set[tuple[int, str]]:
    return {(id(each.original), each.method) for each in node.walk() if each.original is not None}


def _with_inputs(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _with_inputs(source)
