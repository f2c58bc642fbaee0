"""Finds the call in the user's source that made each stage."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import CodeType
from typing import Any

from uplift_nb._core.source import is_users_code
from uplift_nb._experiments.editing import flow
from uplift_nb._experiments.editing.bytecode import calls_in
from uplift_nb._experiments.editing.program import NOT_SEEN, Document, NoDiff, Place, Program
from uplift_nb._frameworks.tensorflow.tfdata.building import is_ours
from uplift_nb._frameworks.tensorflow.tfdata.describe import origin_of
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node

_SOURCES = {"TensorSlice": "from_tensor_slices", "Tensor": "from_tensors", "Range": "range"}
MOST_READINGS = 64

Reading = dict[Node, Place]


class Places:
    """Of one pipeline. The hooks have noted them, unless it was built before they were in place."""

    def __init__(self, program: Program, tree: Node, namespace: Mapping[str, Any]) -> None:
        self.tree = tree
        self.found: Reading = {}
        # For a pipeline that no hook saw: each way in which the source could have made it.
        self.readings: list[Reading] = []
        self._why: dict[Node, str] = {}
        self._program, self._namespace = program, namespace
        for node in tree.walk():
            try:
                self.found[node] = self._noted(node)
            except NoDiff as error:
                self._why[node] = str(error)
        if not any(origin_of(node.original) or is_ours(node.original) for node in tree.chain()[1:]):
            self.readings = self._read_from_source()
            self.found |= self.readings[0] if len(self.readings) == 1 else {}

    def of(self, node: Node) -> Place:
        if node not in self.found:
            raise NoDiff(self._why[node])
        return self.found[node]

    def is_named_result(self, node: Node) -> bool:
        """Whether its call is assigned to a global name, which holds this very dataset."""
        place = self.of(node)
        target = None if place.function else flow.target_of(place)
        return isinstance(target, ast.Name) and self._namespace.get(target.id) is node.original

    def _noted(self, node: Node) -> Place:
        origin = origin_of(node.original)
        if origin is None:
            raise NoDiff(NOT_SEEN)
        place = self._program.locate(origin.site)
        if place.name != (node.method if origin.entry == "__init__" else origin.entry):
            raise made_inside(node, place)
        return place

    def _read_from_source(self) -> list[Reading]:
        chain = self.tree.chain()
        files = [code.co_filename for node in chain for code in codes_of(node)]
        files += [file for file in [self._namespace.get("__file__")] if isinstance(file, str)]
        documents: list[Document | None] = [*self._program.cells, *map(self._program.file, files)]
        calls = [Place(d, call) for d in dict.fromkeys(documents) if d for call in calls_in(d.tree)]
        ends = (place for place in calls if _fits(chain[-1], place) and self._may_end(place))
        found = (each for end in ends for each in self._extend({chain[-1]: end}, chain, calls))
        readings = list(islice(found, MOST_READINGS))
        if len(readings) == MOST_READINGS:
            return []

        def cells(reading: Reading) -> list[int]:
            return [place.document.cell or 0 for place in reading.values()]

        # Of a cell that ran more than once, the latest run counts.
        latest = max(map(cells, readings), default=[])
        return [reading for reading in readings if cells(reading) == latest]

    def _extend(
        self, known: Reading, chain: Sequence[Node], calls: list[Place]
    ) -> Iterator[Reading]:
        """Goes back from the last stage. A reading has to account for all the user's functions."""
        *earlier, node = chain
        feeding = [
            place
            for place in calls
            if earlier
            and _fits(earlier[-1], place)
            and flow.feeds(self._program, place, known[node])
        ]
        for place in feeding:
            yield from self._extend({**known, earlier[-1]: place}, earlier, calls)
        if not feeding and any(map(codes_of, known)) and not any(map(codes_of, earlier)):
            yield known

    def _may_end(self, place: Place) -> bool:
        """Not if it is assigned to a global name that holds another pipeline."""
        target = flow.target_of(place)
        if place.function or not isinstance(target, ast.Name):
            return not isinstance(place.document.parents[place.call], ast.Attribute)
        return self._namespace.get(target.id, self.tree.original) is self.tree.original


def made_inside(node: Node, place: Place) -> NoDiff:
    return NoDiff(
        f"`{place.name}` ({place}) builds `{node.label}` itself. To make the change in your code, "
        "build those stages with tf.data calls of your own"
    )


def is_written_out(node: Node, place: Place) -> bool:
    """Whether the call is that of this stage alone, and not of a helper that makes several."""
    return place.name == _SOURCES.get(class_name(node.original), node.method)


def is_shuffle_of_files(node: Node, place: Place) -> bool:
    return node.method == "shuffle" and place.name == "list_files"


def codes_of(node: Node) -> list[CodeType]:
    """Those of the user's own functions in a stage."""
    codes = (getattr(function._func, "__code__", None) for function in node.functions)
    return [code for code in codes if code and is_users_code(code)]


def _fits(node: Node, place: Place) -> bool:
    if not is_written_out(node, place):
        return is_shuffle_of_files(node, place) and node.inputs[0].method == "source"
    with suppress(IndexError, StopIteration):
        first = [*place.call.args, *(keyword.value for keyword in place.call.keywords)][0]
        for code in codes_of(node):
            if isinstance(first, ast.Lambda):
                return (code.co_name, code.co_firstlineno) == ("<lambda>", first.lineno)
            return code.co_name == ast.unparse(first).rpartition(".")[2]
        value = next(iter(node.args.values()))
        if place.call.args and isinstance(first, ast.Constant) and isinstance(value, int):
            return bool(first.value == value)
    return True
