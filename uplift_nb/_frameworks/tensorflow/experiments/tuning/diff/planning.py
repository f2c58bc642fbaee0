"""Lists the ways in which the user's calls could be changed to give a tuned pipeline."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, islice, product
from typing import Any

import tensorflow as tf

from uplift_nb._experiments.editing import flow
from uplift_nb._experiments.editing.arguments import parameters_of, read_arguments
from uplift_nb._experiments.editing.editor import Call, Edits
from uplift_nb._experiments.editing.program import NoDiff, Place, Program
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.places import (
    Places,
    is_shuffle_of_files,
    is_written_out,
    made_inside,
)
from uplift_nb._frameworks.tensorflow.tfdata.code import spell_argument
from uplift_nb._frameworks.tensorflow.tfdata.tree import READERS, Node, is_function

MOST_MOVED, MOST_WAYS = 3, 16
TENSORFLOW = ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2")


@dataclass(frozen=True)
class Stretch:
    """Stages that follow each other with no join between, before and after tuning."""

    old: Sequence[Node]
    new: Sequence[Node]

    def before(self, node: Node) -> Node | None:
        """The user's stage that a tuned one stands for."""
        return next((each for each in self.old if each.original is node.original), None)

    @property
    def dropped(self) -> list[Node]:
        return [node for node in self.old if node not in map(self.before, self.new)]

    def choices_of_moved(self) -> Iterator[list[Node]]:
        """The sets of tuned stages without which the rest is in its old order, smallest first."""
        ranks = {node: self.old.index(old) for node in self.new if (old := self.before(node))}
        # A stage with no function of the user's is the easier one to move.
        movable = sorted(list(ranks)[1:], key=lambda node: bool(node.functions))
        for moved in (c for n in range(len(movable) + 1) for c in combinations(movable, n)):
            rest = [rank for node, rank in ranks.items() if node not in moved]
            if rest == sorted(rest):
                yield list(moved)
                if not moved or len(moved) > MOST_MOVED:
                    return


def stretches(old: Node, new: Node) -> Iterator[Stretch]:
    before, after = old.chain(), new.chain()
    start = next(n for n, node in enumerate(before) if node.original is after[0].original)
    for pair in zip(before[start].inputs, after[0].inputs, strict=False):
        yield from stretches(*pair)
    yield Stretch(before[start:], [before[start].on(*after[0].inputs), *after[1:]])


def changed_arguments(old: Node, new: Node) -> dict[str, str | None]:
    keys = (key for key in {**old.args, **new.args} if old.args.get(key) is not new.args.get(key))
    return {
        key: spell_argument(key, new.args[key]) if key in new.args else None
        for key in keys
        if is_function(new.args.get(key)) or old.args.get(key) != new.args.get(key)
    }


def write_call(node: Node) -> str:
    """Of a stage that tuning adds."""
    words = [(key, spell_argument(key, value)) for key, value in node.args.items()]
    texts = [f"{key}={text}" if index else text for index, (key, text) in enumerate(words)]
    return f"{node.method}({', '.join(texts)})"


def function_of(method: str) -> Any:
    return getattr(tf.data if method in READERS else tf.data.Dataset, method)


class Planner:
    def __init__(self, program: Program, places: Places) -> None:
        self._program, self._places = program, places
        self._refusals: list[NoDiff] = []

    def ways_to(self, tuned: Node) -> Iterator[Edits]:
        """The smallest change comes first. Raises why, if there is none."""
        parts = []
        for stretch in stretches(self._places.tree, tuned):
            self._refusals.clear()
            ways = islice(self._ways_in(stretch), MOST_WAYS)
            parts.append(sorted(ways, key=_count_far_moves))
            if not parts[-1]:
                raise self._refusals[0]
        for choice in islice(product(*parts), MOST_WAYS):
            yield {place: calls for edits in choice for place, calls in edits.items()}

    def _ways_in(self, stretch: Stretch) -> Iterator[Edits]:
        for moved in stretch.choices_of_moved():
            is_loose = {node: node in moved or node.original is None for node in stretch.new}
            runs = [list(run) for loose, run in groupby(stretch.new, is_loose.get) if loose]
            # A run of such stages goes after the stage before it, or before the one after it.
            for sides in product((-1, 1), repeat=len(runs)):
                try:
                    yield self._edits(stretch, list(zip(runs, sides, strict=True)))
                except NoDiff as refusal:
                    self._refusals.append(refusal)

    def _edits(self, stretch: Stretch, runs: list[tuple[list[Node], int]]) -> Edits:
        edits: dict[Place, list[Call]] = {self._own_place(node): [] for node in stretch.dropped}
        loose = [node for run, _ in runs for node in run]
        for node in stretch.new:
            old = stretch.before(node)
            if old and node in loose:
                edits[self._places.of(old)] = self._left_behind(old)
            elif old and changed_arguments(old, node):
                place = self._own_place(old)
                edits[place] = [self._changed(old, node, place)]
        for run, side in runs:
            index = stretch.new.index(run[0] if side < 0 else run[-1]) + side
            anchor = stretch.before(stretch.new[index]) if index < len(stretch.new) else None
            if anchor is None:
                raise NoDiff("no stage follows")
            place = self._end_of(anchor, stretch) if side < 0 else self._method_place(anchor)
            calls = [self._arriving(node, stretch, anchor, place) for node in run]
            own = edits.get(place, [Call(place)])
            edits[place] = [*own, *calls] if side < 0 else [*calls, *own]
        return edits

    def _own_place(self, node: Node) -> Place:
        place = self._places.of(node)
        if not is_written_out(node, place):
            raise made_inside(node, place)
        if node.inputs and node.method not in READERS and _is_on_class(place):
            raise NoDiff(f"`{node.label}` is not called on its dataset ({place})")
        return place

    def _method_place(self, node: Node) -> Place:
        if node.method in READERS:
            raise NoDiff(f"`{node.label}` is no method of a dataset")
        return self._own_place(node)

    def _end_of(self, node: Node, stretch: Stretch) -> Place:
        """The call whose result is this stage."""
        place = self._places.of(node)
        later = stretch.old[stretch.old.index(node) + 1 :]
        # A helper's shuffle that has moved away no longer stands between.
        inner = [n for n in later if self._places.found.get(n) == place]
        inner = [
            n for n in inner if not (is_written_out(n, place) or is_shuffle_of_files(n, place))
        ]
        # Another library's loader may give two datasets, or hang `class_names` on one.
        is_plain = all(name.startswith("_") for name in vars(node.original))
        is_result = hasattr(tf.data.Dataset, place.name) or is_written_out(node, place)
        if inner or not (is_result or (is_plain and self._places.is_named_result(node))):
            raise made_inside(node, place)
        return place

    def _left_behind(self, node: Node) -> list[Call]:
        place = self._places.of(node)
        if not is_shuffle_of_files(node, place):
            self._method_place(node)
            return []
        parameters = parameters_of(tf.data.Dataset.list_files)
        if read_arguments(place.call, parameters).get("shuffle", "True") != "True":
            raise NoDiff(f"`list_files` does not always shuffle ({place})")
        return [Call(place, arguments={"shuffle": "False"}, parameters=parameters)]

    def _arriving(self, node: Node, stretch: Stretch, anchor: Node, place: Place) -> Call:
        old = stretch.before(node)
        if old is None:
            return self._new(node, place)
        first, last = sorted(map(stretch.old.index, (old, anchor)))
        path = list(dict.fromkeys(map(self._places.of, stretch.old[first : last + 1])))
        source = self._places.of(old)
        if not flow.can_move(self._program, path, source, runs_code=bool(node.functions)):
            raise NoDiff(
                f"`{node.label}` ({source}) would have to move past a condition, or past other "
                "code that uses the half-built dataset"
            )
        if is_shuffle_of_files(old, source):
            return self._new(node, place)
        return self._changed(old, node, place)

    def _changed(self, old: Node, new: Node, destination: Place) -> Call:
        arguments = changed_arguments(old, new)
        spelling = _Spelling(self._program, destination)
        return Call(
            self._places.of(old),
            new.method if new.method != old.method else "",
            {key: text and spelling.adapt(text) for key, text in arguments.items()},
            parameters_of(function_of(new.method)),
            imports=spelling.imports,
        )

    def _new(self, node: Node, place: Place) -> Call:
        spelling = _Spelling(self._program, place)
        if node.method != "with_options":
            return Call(text=spelling.adapt(write_call(node)), imports=spelling.imports)
        taken = flow.names_in(self._program, place.document)
        name = next(
            n for n in ("options", *(f"options_{k}" for k in range(2, 999))) if n not in taken
        )
        setup = [f"{name} = {spelling.adapt('tf.data.Options()')}"]
        setup += [f"{name}.{path} = {value!r}" for path, value in node.args.items()]
        return Call(text=f"with_options({name})", setup=setup, imports=spelling.imports)


class _Spelling:
    """The names that TensorFlow and AUTOTUNE have at one place."""

    def __init__(self, program: Program, place: Place) -> None:
        self._meanings = flow.meanings_at(program, place)
        self.imports: list[str] = []

    def adapt(self, text: str) -> str:
        names = self._meanings.items()
        if own := next((name for name, it in names if (it or "").endswith(".AUTOTUNE")), None):
            text = text.replace("tf.data.AUTOTUNE", own)
        if "tf." not in text:
            return text
        if own := next((name for name, it in names if it in TENSORFLOW), None):
            return text.replace("tf.", f"{own}.")
        if "tf" in self._meanings:  # as something that cannot be told from the source
            self.imports[:] = ["import tensorflow"]
            return text.replace("tf.", "tensorflow.")
        self.imports[:] = ["import tensorflow as tf"]
        return text


def _count_far_moves(edits: Edits) -> int:
    """Of the calls that leave their statement."""
    moves = ((call.place, place) for place, calls in edits.items() for call in calls if call.place)
    return sum(source.statement is not place.statement for source, place in moves)


def _is_on_class(place: Place) -> bool:
    """As in `tf.data.Dataset.map(ds, load)`."""
    return place.receiver is None or ast.unparse(place.receiver).rpartition(".")[2] == "Dataset"
